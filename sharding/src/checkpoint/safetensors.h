#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/disk.h"
#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// Tensors of one dtype, to be stored as one of this `shape`.
struct JoinedTensor {
  std::string name{};
  std::vector<at::Tensor> parts{};
  std::vector<std::int64_t> shape{0};
};

/// Gives all of a tensor that may be sharded.
using GatherWhole = std::function<at::Tensor(const at::Tensor&)>;

/// Writes a safetensors file and syncs it. Tensors come to the host one at a time, the widest types
/// first. If it `replaces` a file, that happens in one step.
Fingerprint write_tensors(const fs::path& path, const std::vector<NamedTensor>& tensors,
                          const std::vector<JoinedTensor>& joined = {}, bool replaces = false,
                          const GatherWhole& gather = nullptr);

/// The values of a contiguous host tensor.
inline std::string_view memory_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// A tensor in a file, which stays open, and so readable even if it is removed or replaced.
struct StoredTensor {
  /// A new host tensor.
  [[nodiscard]] at::Tensor read() const;
  /// Fills `target`, of any dtype and device, with the elements from `first` on.
  void read_into(const at::Tensor& target, std::int64_t first = 0) const;

  std::shared_ptr<const ExistingFile> file;
  std::int64_t start;
  at::ScalarType dtype;
  std::vector<std::int64_t> shape;
};

/// A safetensors file whose header has been checked against its size, so that reading from it can
/// take no more memory than the file is long. It is open only while a `StoredTensor` of it
/// lives.
class TensorFile {
 public:
  struct Entry {
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::int64_t numel;
    /// From the start of the data.
    std::int64_t offset;
  };

  explicit TensorFile(fs::path path);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Null if there is none of that name.
  [[nodiscard]] const Entry* find(const std::string& name) const;

  /// Throws if the file has changed since its header was read.
  [[nodiscard]] StoredTensor open(const Entry& entry) const;
  [[nodiscard]] at::Tensor read(const Entry& entry) const { return open(entry).read(); }

 private:
  fs::path path_;
  std::uint64_t version_ = 0;
  mutable std::weak_ptr<const ExistingFile> opened_;
  std::int64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace lockstep::detail
