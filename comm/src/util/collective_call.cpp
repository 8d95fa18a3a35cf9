#include "comm/internal/collective_call.h"

#include <bit>
#include <vector>

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/errors.h"
#include "comm/internal/hash.h"
#include "comm/internal/text.h"

namespace lockstep::detail {

void CollectiveCall::require_at_least(std::string_view name, std::int64_t value,
                                      std::int64_t least) {
  if (value >= least) return;
  set_error(fmt::format("expected {} to be at least {}, got {}. Set it.", name, least, value));
}

void CollectiveCall::set_error_from_exception() {
  if (!error.empty()) return;
  thrown = std::current_exception();
  try {
    throw;
  } catch (const std::exception& exception) {
    // The message that this becomes a part of names the ranks.
    error = summary_of(exception, /*with_ranks=*/false);
  } catch (...) {
    error = kNoMessage;
  }
}

void CollectiveCall::attempt(const std::function<void()>& work) {
  try {
    if (error.empty()) work();
  } catch (...) {
    set_error_from_exception();
  }
}

CollectiveCall CollectiveCall::with_op(Reduce reduction) const {
  CollectiveCall step = *this;
  step.op = reduction;
  return step;
}

CollectiveCall CollectiveCall::with_root(int rank) const {
  CollectiveCall step = *this;
  step.root = rank;
  return step;
}

std::uint64_t CollectiveCall::digest() const {
  const std::hash<std::string_view> hash_text;
  const auto code = [](auto choice) {
    return choice ? static_cast<std::uint64_t>(*choice) + 1 : 0;
  };
  std::uint64_t hash =
      hash_combine(hash_text(pairing.empty() ? operation : pairing), hash_text(site.label));
  hash = hash_combine(hash, code(dtype) | code(op) << 8 | code(root) << 16);
  hash = hash_combine(hash, std::bit_cast<std::uint64_t>(header.join_tag));
  if (compares_counts) return hash_combine(hash, c10::multiply_integers(shape));
  for (const std::int64_t extent : shape) hash = hash_combine(hash, extent);
  return hash;
}

std::string CollectiveCall::describe() const {
  // What a larger operation sends would only distract from an error that has its own description.
  const bool in_detail = is_users_data || error.empty();
  std::vector<std::string> arguments;
  if (op && in_detail) arguments.emplace_back(name_of(*op));
  if (root && in_detail && pairing.empty()) arguments.push_back(fmt::format("root {}", *root));

  std::string text = spelled(operation);
  if (!arguments.empty()) text += fmt::format("({})", fmt::join(arguments, ", "));
  if (!site.label.empty()) text += fmt::format(" \"{}\"", site.label);
  if (dtype && in_detail) text += " of " + detail::describe(*dtype, shape);
  return text + " at " + detail::describe(site);
}

std::string_view name_of(Reduce op) {
  constexpr std::array kNames{"sum", "mean", "min", "max", "product"};
  const auto index = static_cast<std::size_t>(op);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::string describe(c10::ScalarType dtype, c10::IntArrayRef shape) {
  std::vector<std::string> extents;
  for (const std::int64_t extent : shape) {
    extents.push_back(extent == CollectiveCall::kAnyExtent ? "*" : std::to_string(extent));
  }
  return fmt::format("{}[{}]", c10::getDtypeNames(dtype).first, fmt::join(extents, ", "));
}

}  // namespace lockstep::detail
