#include "comm/src/util/collective_call.h"

#include <functional>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/src/util/hash.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

void CollectiveCall::require_at_least(std::string_view name, std::int64_t value,
                                      std::int64_t least) {
  if (value >= least) return;
  set_error(fmt::format("expected {} to be at least {}, got {}. Set it.", name, least, value));
}

void CollectiveCall::attempt(const std::function<void()>& work) {
  try {
    if (error.empty()) work();
  } catch (const std::exception& error) {
    // The message that this becomes a part of names the ranks.
    std::string_view cause = cause_of(error);
    const std::size_t end = cause.find_first_not_of("0123456789", std::size("rank ") - 1);
    if (cause.starts_with("rank ") && end != cause.npos && cause.substr(end).starts_with(", in ")) {
      cause.remove_prefix(end + 2);
    }
    set_error(std::string(cause));
  } catch (...) {
    set_error(std::string(kNoMessage));
  }
}

std::uint64_t CollectiveCall::digest() const {
  const std::hash<std::string_view> hash_text;
  const auto code = [](auto choice) {
    return choice ? static_cast<std::uint64_t>(*choice) + 1 : 0;
  };
  std::uint64_t hash = hash_combine(hash_text(operation), hash_text(site.label));
  hash = hash_combine(hash, code(dtype) | code(op) << 8 | code(root) << 16);
  hash = hash_combine(hash, header.join_tag);
  for (const std::int64_t extent : shape) hash = hash_combine(hash, extent);
  return hash;
}

std::string CollectiveCall::describe() const {
  // What a larger operation sends would only distract from a problem that has words of its own.
  const bool in_detail = is_users_data || error.empty();
  std::vector<std::string> arguments;
  if (op && in_detail) arguments.emplace_back(name_of(*op));
  if (root && in_detail) arguments.push_back(fmt::format("root {}", *root));

  std::string text(operation);
  if (!arguments.empty()) text += fmt::format("({})", fmt::join(arguments, ", "));
  if (!site.label.empty()) text += fmt::format(" \"{}\"", site.label);
  if (dtype && in_detail) text += " of " + detail::describe(*dtype, shape);
  return text + " at " + detail::describe(site.where);
}

std::string_view name_of(Reduce op) {
  switch (op) {
    case Reduce::sum:
      return "sum";
    case Reduce::mean:
      return "mean";
    case Reduce::min:
      return "min";
    case Reduce::max:
      return "max";
    case Reduce::product:
      return "product";
  }
  return "unknown";
}

std::string describe(c10::ScalarType dtype, c10::IntArrayRef shape) {
  std::vector<std::string> extents;
  for (const std::int64_t extent : shape) {
    extents.push_back(extent == CollectiveCall::kAnyExtent ? "*" : std::to_string(extent));
  }
  return fmt::format("{}[{}]", c10::getDtypeNames(dtype).first, fmt::join(extents, ", "));
}

}  // namespace lockstep::detail
