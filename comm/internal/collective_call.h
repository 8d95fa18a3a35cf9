#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <lockstep/call_site.h>
#include <lockstep/reduce.h>

#include "comm/internal/check_header.h"

namespace lockstep::detail {

/// One rank's view of a collective call. Ranks must agree on all of it but the source line, the
/// error and the header's numbers.
struct CollectiveCall {
  /// Stands in a shape for an extent in which ranks may differ.
  static constexpr std::int64_t kAnyExtent = -1;

  std::string_view operation;
  CallSite site;
  std::optional<c10::ScalarType> dtype{};
  c10::DimVector shape{};
  std::optional<Reduce> op{};
  std::optional<int> root{};
  /// Why this rank cannot make the call, with the remedy. Every rank will throw it.
  std::string error{};
  CheckHeader header{};
  /// The dtype, shape, op and root are the caller's own, and not those of some step within the
  /// call.
  bool is_users_data = false;
  /// Set where two ranks make different operations that belong together. It is compared in place
  /// of `operation`.
  std::string_view pairing{};
  /// The exception that `error` describes, if it is about one.
  std::exception_ptr thrown{};
  /// As in torch.distributed, shapes need only have the same number of elements.
  bool compares_counts = false;

  /// Keeps the first error, which tends to be the cause of the others.
  void set_error(std::string reason) {
    if (error.empty()) error = std::move(reason);
  }

  /// Within a `catch`: makes that exception the error.
  void set_error_from_exception();

  /// Sets an error if an argument or option is too small.
  void require_at_least(std::string_view name, std::int64_t value, std::int64_t least);

  /// Runs this rank's own `work`, unless there is an error already. What it throws becomes the
  /// error, so that the other ranks hear of it and do not wait.
  void attempt(const std::function<void()>& work);

  /// The same call, as a step of a larger operation that reduces or has a root.
  [[nodiscard]] CollectiveCall with_op(Reduce reduction) const;
  [[nodiscard]] CollectiveCall with_root(int rank) const;

  [[nodiscard]] std::uint64_t digest() const;
  /// "all_reduce(sum) of float32[2, 3] at train.cpp:42".
  [[nodiscard]] std::string describe() const;
};

/// The same place, with another label.
inline CallSite labelled(CallSite site, std::string label) {
  site.label = std::move(label);
  return site;
}

std::string_view name_of(Reduce op);
/// "float32[2, 3]".
std::string describe(c10::ScalarType dtype, c10::IntArrayRef shape);
inline std::string describe_tensor(const at::Tensor& tensor) {
  return tensor.defined() ? describe(tensor.scalar_type(), tensor.sizes()) : "an undefined tensor";
}

/// Records the dtype and shape of a tensor that the call reads, and checks the tensor against the
/// call's reduction. Returns false if the call has an error, which its check will throw.
bool take_input(CollectiveCall& call, const at::Tensor& tensor, int group_size);
void check_root(CollectiveCall& call, int group_size);

}  // namespace lockstep::detail
