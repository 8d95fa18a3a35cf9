#pragma once

#include <type_traits>
#include <utility>
#include <vector>

#include <mpi.h>

namespace lockstep::detail {

/// Throws `CommunicationError` unless an MPI call succeeded.
void check_mpi(int status, const char* call);

/// Owns an MPI communicator. Its calls block with no deadline, so they serve set-up, when every
/// rank is known to be present. The default is a lone rank, which needs no MPI at all.
class MpiComm {
 public:
  MpiComm() = default;
  MpiComm(MpiComm&& other) noexcept
      : comm_(std::exchange(other.comm_, MPI_COMM_NULL)), rank_(other.rank_), size_(other.size_) {}
  ~MpiComm();

  static MpiComm world();

  [[nodiscard]] MPI_Comm get() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// The ranks with the same `color`, which is not negative, in their present order.
  [[nodiscard]] MpiComm split(int color) const;
  /// The ranks that can share memory with this one.
  [[nodiscard]] MpiComm split_by_machine() const;

  [[nodiscard]] bool all(bool condition) const;

  /// Lets MPI push out what this rank has sent, which it does only within a call. Does not block.
  void make_progress() const {
    int has_message = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &has_message, MPI_STATUS_IGNORE),
              "MPI_Iprobe");
  }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] T broadcast(T value) const {
    if (size_ > 1) check_mpi(MPI_Bcast(&value, sizeof(T), MPI_BYTE, 0, comm_), "MPI_Bcast");
    return value;
  }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::vector<T> all_gather(const T& value) const {
    std::vector<T> values(size_, value);
    if (size_ > 1) {
      check_mpi(
          MPI_Allgather(&value, sizeof(T), MPI_BYTE, values.data(), sizeof(T), MPI_BYTE, comm_),
          "MPI_Allgather");
    }
    return values;
  }

 private:
  explicit MpiComm(MPI_Comm comm);

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace lockstep::detail
