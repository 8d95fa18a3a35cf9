#include "metrics/src/gather/schema_checker.h"

#include <algorithm>

#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/inputs.h"

namespace lockstep::detail {

bool is_same_type(const Value& first, const Value& other) {
  if (first.kind != other.kind || first.width != other.width) return false;
  if (first.kind == Value::Kind::fields) return first.children.size() == other.children.size();
  return first.kind != Value::Kind::optional || first.bytes == other.bytes;
}

void require_same_keys(Part first, Part other, const Path& path) {
  const std::vector<Value>& expected = first.value->children;
  const std::vector<Value>& found = other.value->children;
  const auto [left, right] = std::ranges::mismatch(expected, found, {}, &Value::key, &Value::key);
  if (left == expected.end() && right == found.end()) return;
  const bool is_missing =
      right == found.end() || (left != expected.end() && left->key < right->key);
  throw Error(
      fmt::format("{}.{} is {} on rank {}, unlike in the first such map, from rank {}. Give these "
                  "maps the same keys, or use a list of pairs where keys may differ.",
                  path.text(), is_missing ? left->key : right->key,
                  is_missing ? "missing" : "present", other.rank, first.rank));
}

void SchemaChecker::require(Part part, const Path& path) {
  Value& value = *part.value;
  if (first_.value != nullptr && !is_same_type(*first_.value, value)) return;
  if (value.kind == Value::Kind::tensor) {
    if (!value.tensor.defined() || value.tensor.numel() == 0) return;
    if (first_.value == nullptr) first_ = part;
    const at::Tensor& expected = first_.value->tensor;
    if (value.tensor.scalar_type() == expected.scalar_type()) return;
    throw Error(fmt::format(
        "{} is {} on rank {}, but the first such tensor, from rank {}, is {}. Convert them to one "
        "dtype.",
        path.text(), describe_tensor(value.tensor), part.rank, first_.rank,
        describe_tensor(expected)));
  }
  if (value.kind == Value::Kind::list || value.children.empty()) return;
  if (first_.value == nullptr) {
    first_ = part;
    children_.resize(value.children.size());
  }
  if (value.kind == Value::Kind::map) require_same_keys(first_, part, path);
  for (std::size_t i = 0; i < children_.size(); ++i) {
    children_[i].require({&value.children[i], part.rank}, path.into(value, i));
  }
}

}  // namespace lockstep::detail
