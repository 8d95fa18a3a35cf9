#pragma once

#include <cstdint>
#include <optional>
#include <typeinfo>
#include <vector>

#include <lockstep/detail/value.h>
#include <lockstep/group.h>

// Collectives for nested values: tensors, numbers, enums, `std::string`, vectors, optionals, pairs,
// tuples, arrays, maps with string or integer keys, and structs that list their `LOCKSTEP_FIELDS`.
//
// Every rank passes the same type. A rank with nothing passes an undefined tensor, an empty
// container or `std::nullopt`. Maps that are not empty must have the same keys, and tensors with
// elements the same dtype; if not, every rank throws, with the path of the value at fault. The
// number of collectives does not depend on the number of leaves. A value has at most 4,096 levels.
//
// Tensors come back contiguous and outside autograd. Those that are not concatenated share a buffer
// with the others from their rank: `clone()` one to keep it alone.

/// Inside a default-constructible struct, lists the members that are gathered. Others come back as
/// their defaults, so a derived struct needs a list of its own.
#define LOCKSTEP_FIELDS(...)                            \
  static constexpr const char* lockstep_field_names() { \
    return #__VA_ARGS__;                                \
  }                                                     \
  auto lockstep_fields() {                              \
    return std::tie(__VA_ARGS__);                       \
  }                                                     \
  auto lockstep_fields() const {                        \
    return std::tie(__VA_ARGS__);                       \
  }

namespace lockstep {

struct GatherOptions {
  /// The one rank that gets the result; the others get an empty one. By default, all get it.
  std::optional<int> root{};
  /// Puts every tensor on the CPU. Otherwise one that was on a GPU is on the group's `device()`.
  bool to_host = false;
  /// Lets concatenated tensors differ after their first dimension, and fills the ends with this
  /// value. The dtype of a tensor that needs it must be able to hold it.
  std::optional<at::Scalar> pad_value{};
  /// A larger result is refused before it is allocated. A call may briefly need twice its result.
  std::int64_t max_bytes = std::int64_t{4} << 30;
  /// For `gather_by_id`: lets the rows of a repeated id differ, as under dropout or augmentation.
  bool keep_first = false;
};

namespace detail {

enum class Arrangement { by_rank, concatenated, by_id };

/// Empty on a rank that is not the root. `ids` matter only `by_id`.
LOCKSTEP_API std::optional<Value> gather_value(const Group& group, Arrangement arrangement,
                                               const std::type_info& type, const Value& value,
                                               Value ids, const GatherOptions& options,
                                               CallSite site);

template <class Result, class T>
Result gather_as(const Group& group, Arrangement arrangement, const T& value, Value ids,
                 const GatherOptions& options, CallSite site) {
  std::optional<Value> gathered = gather_value(group, arrangement, typeid(T), to_value(value),
                                               std::move(ids), options, std::move(site));
  Result result{};
  if constexpr (PackedVector<Result> && !std::is_same_v<Result, T>) {
    // One number from each rank comes as a list, not packed.
    if (gathered) {
      for (Value& child : gathered->children) from_value(child, result.emplace_back());
    }
  } else if (gathered) {
    from_value(*gathered, result);
  }
  return result;
}

}  // namespace detail

/// Every rank's `value`, whole, in rank order.
template <class T>
[[nodiscard]] std::vector<T> gather_by_rank(const Group& group, const T& value,
                                            const GatherOptions& options = {}, CallSite site = {}) {
  return detail::gather_as<std::vector<T>>(group, detail::Arrangement::by_rank, value, {}, options,
                                           std::move(site));
}

/// The ranks' values as one, in rank order. Tensors concatenate along their first dimension, where
/// one without dimensions counts as a row. Vectors are appended, and their items stay whole.
/// Structs, tuples and maps are concatenated member by member. A number or a string outside a
/// vector must be the same on all ranks.
template <class T>
[[nodiscard]] T gather_concatenated(const Group& group, const T& value,
                                    const GatherOptions& options = {}, CallSite site = {}) {
  return detail::gather_as<T>(group, detail::Arrangement::concatenated, value, {}, options,
                              std::move(site));
}

/// As `gather_concatenated`, where each tensor has a row, and each vector an item, for each of this
/// rank's sample `ids`. They come back in ascending order of id. An id that comes again is taken
/// for a sampler's padding: the first from the lowest rank is kept. If they differ, it throws.
template <class T>
[[nodiscard]] T gather_by_id(const Group& group, const std::vector<std::int64_t>& ids,
                             const T& value, const GatherOptions& options = {},
                             CallSite site = {}) {
  return detail::gather_as<T>(group, detail::Arrangement::by_id, value, detail::to_value(ids),
                              options, std::move(site));
}

/// With the ids in a 1-D integer tensor on any device, which may be undefined if there are none.
template <class Ids, class T>
  requires std::is_same_v<Ids, at::Tensor>
[[nodiscard]] T gather_by_id(const Group& group, const Ids& ids, const T& value,
                             const GatherOptions& options = {}, CallSite site = {}) {
  return detail::gather_as<T>(group, detail::Arrangement::by_id, value, detail::to_value(ids),
                              options, std::move(site));
}

}  // namespace lockstep
