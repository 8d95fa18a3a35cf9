#include "sharding/src/weights/matching.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <tuple>

#include <fmt/format.h>

#include "sharding/src/checkpoint/staged_weights.h"
#include "sharding/src/weights/names.h"

namespace lockstep::detail {
namespace {

/// Names as they are compared, each with the name that it came from.
using Keys = std::multimap<std::string, std::string, std::less<>>;

/// One way to map the file's names to the model's.
struct NameMapping {
  bool is_plain = false;
  std::string file_prefix{};
  std::string model_prefix{};
};

std::string renamed(const std::string& name, const LoadWeightsOptions& options) {
  // Of the starts that match, the longest is the last in order.
  std::string result = name;
  for (const auto& [from, to] : options.rename) {
    if (name.starts_with(from)) result = to + name.substr(from.size());
  }
  return result;
}

/// The prefix of `longer` without which most of its keys are in `shorter`, and how many are. The
/// count is 0 if two prefixes do equally well, as a teacher's and a student's would.
std::pair<std::string, int> best_prefix(const Keys& longer, const Keys& shorter) {
  std::map<std::string, int> matches;
  for (const auto& [key, name] : longer) {
    for (std::size_t dot = key.find('.'); dot != key.npos; dot = key.find('.', dot + 1)) {
      if (shorter.contains(std::string_view(key).substr(dot + 1)))
        ++matches[key.substr(0, dot + 1)];
    }
  }
  const auto count_of = [](const auto& each) { return each.second; };
  const auto best = std::ranges::max_element(matches, {}, count_of);
  if (best == matches.end() || std::ranges::count(matches, best->second, count_of) > 1) return {};
  return *best;
}

/// The modules that all keys are within, if they have several modules in them; else empty.
std::string wrapper_of(const Keys& keys) {
  if (keys.empty()) return {};
  const std::string& first = keys.begin()->first;
  const auto common = std::ranges::mismatch(first, keys.rbegin()->first).in1 - first.begin();
  const std::size_t end = first.substr(0, common).rfind('.') + 1;
  return first.find('.', end) != first.npos ? first.substr(0, end) : "";
}

class Matcher {
 public:
  Matcher(const ModelView& model, const WeightFiles& files, const LoadWeightsOptions& options)
      : files_(files), options_(options), targets_(model.state()) {
    for (const NamedTensor& parameter : model.parameters)
      parameters_.insert(parameter.tensor.unsafeGetTensorImpl());
    // An adapter's file has no weights of the modules that it adapts.
    for (const auto& [name, source] : files.tensors()) {
      const auto module = adapted_module(name);
      if (!module) continue;
      has_adapter_ = true;
      const auto within = std::ranges::subrange(files.tensors().lower_bound(std::string(*module)),
                                                files.tensors().end()) |
                          std::views::keys | std::views::take_while([&](const std::string& other) {
                            return other.starts_with(*module);
                          });
      is_adapter_ = is_adapter_ || std::ranges::none_of(within, [](const std::string& other) {
                      return other.ends_with("weight") && other.find("lora_") == other.npos;
                    });
    }
  }

  [[nodiscard]] std::vector<NameMapping> mappings() const {
    std::vector<NameMapping> found;
    for (const bool is_plain : {false, true}) {
      found.push_back({is_plain});
      const Keys in_file = file_keys(found.back());
      Keys in_model;
      for (const NamedTensor& target : targets_)
        in_model.emplace(*key_of(target.name, is_plain, ""), target.name);
      if (auto [prefix, matches] = best_prefix(in_file, in_model); matches > 0)
        found.push_back({.is_plain = is_plain, .file_prefix = std::move(prefix)});
      if (auto [prefix, matches] = best_prefix(in_model, in_file); matches > 0)
        found.push_back({.is_plain = is_plain, .model_prefix = std::move(prefix)});
      // A wrapper around a base model, and a file with that model under a task's prefix.
      const std::string wrapper = wrapper_of(in_model);
      if (wrapper.empty()) continue;
      Keys wrapped;
      for (const auto& [key, name] : in_model) wrapped.emplace(key.substr(wrapper.size()), name);
      if (auto [prefix, matches] = best_prefix(in_file, wrapped); matches > 0)
        found.push_back({is_plain, std::move(prefix), wrapper});
    }
    return found;
  }

  [[nodiscard]] Matching match(const NameMapping& mapping) const {
    Matching matching;
    const Keys in_file = file_keys(mapping);
    std::set<std::string_view> taken;
    std::set<Memory> filled;
    std::vector<const NamedTensor*> unmatched;
    for (const NamedTensor& target : targets_) {
      const auto key = key_of(target.name, mapping.is_plain, mapping.model_prefix);
      // An adapter's copy of a module goes beside the original, and not over it.
      const bool is_found = key && in_file.count(*key) == 1 &&
                            !(is_adapter_ && has_part(target.name, "original_module"));
      if (!is_found) {
        if (!is_ignored(target.name)) unmatched.push_back(&target);
        continue;
      }
      const std::string& source = in_file.find(*key)->second;
      taken.insert(source);
      if (is_ignored(target.name) || is_ignored(source)) continue;
      const TensorFile::Entry& entry = *files_.tensors().at(source).entry;
      matching.pairs.push_back({target, source, misfit_of(target, entry, /*may_convert=*/true)});
      filled.insert(memory_of_target(target));
    }

    std::vector<std::string> kept;
    for (const NamedTensor* target : unmatched) {
      if (filled.contains(memory_of_target(*target)) || is_outside_adapter(*target)) continue;
      (may_be_missing(*target) ? kept : matching.missing).push_back(target->name);
    }
    std::vector<std::string> unused;
    for (const auto& [name, source] : files_.tensors()) {
      if (taken.contains(name) || is_ignored(name)) continue;
      (may_be_left(name, *source.entry, mapping) ? unused : matching.leftover).push_back(name);
    }

    std::vector<std::string>& notes = matching.notes;
    const auto example = std::ranges::find_if(
        matching.pairs, [](const Matching::Pair& pair) { return pair.target.name != pair.source; });
    if (example != matching.pairs.end() &&
        (mapping.is_plain || !mapping.file_prefix.empty() || !mapping.model_prefix.empty())) {
      notes.push_back(fmt::format("Names differ as the file's '{}' does from the model's '{}'.",
                                  quotable(example->source), example->target.name));
    }
    if (!unused.empty())
      notes.push_back(fmt::format("The model has no use for {}.", quote_names(unused)));
    if (!kept.empty()) notes.push_back(fmt::format("It keeps its own {}.", quote_names(kept)));
    return matching;
  }

 private:
  /// Tells tied tensors, also where loading a trace has made them two.
  using Memory = std::tuple<const void*, std::int64_t, std::int64_t>;
  static Memory memory_of_target(const NamedTensor& target) {
    const at::Tensor& tensor = target.tensor;
    if (tensor.numel() == 0 || !tensor.has_storage()) return {tensor.unsafeGetTensorImpl(), 0, 0};
    return {tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), tensor.numel()};
  }

  /// Unset for a name outside the prefix.
  [[nodiscard]] std::optional<std::string> key_of(const std::string& name, bool is_plain,
                                                  std::string_view prefix) const {
    const std::string key = is_plain ? plain_name(name, options_.adapter) : name;
    return key.starts_with(prefix) ? std::optional(key.substr(prefix.size())) : std::nullopt;
  }

  [[nodiscard]] Keys file_keys(const NameMapping& mapping) const {
    Keys keys;
    for (const auto& [name, source] : files_.tensors()) {
      if (auto key = key_of(renamed(name, options_), mapping.is_plain, mapping.file_prefix))
        keys.emplace(std::move(*key), name);
    }
    return keys;
  }

  [[nodiscard]] bool is_ignored(const std::string& name) const {
    return std::ranges::any_of(options_.ignore,
                               [&](const std::string& start) { return name.starts_with(start); });
  }

  /// What an adapter's file is not expected to have: the base model, and other adapters.
  [[nodiscard]] bool is_outside_adapter(const NamedTensor& target) const {
    if (!is_adapter_) return false;
    if (has_part(target.name, "modules_to_save")) return !has_part(target.name, options_.adapter);
    return !adapted_module(target.name) || is_of_another_adapter(target.name, options_.adapter);
  }

  [[nodiscard]] bool may_be_missing(const NamedTensor& target) const {
    if (!has_adapter_ && adapted_module(target.name)) return true;
    return !parameters_.contains(target.tensor.unsafeGetTensorImpl()) &&
           is_derived_buffer(target.name);
  }

  [[nodiscard]] bool may_be_left(const std::string& name, const TensorFile::Entry& entry,
                                 const NameMapping& mapping) const {
    if (adapted_module(name)) return false;
    // A task's head, beside the base model that was asked for.
    if (!key_of(renamed(name, options_), mapping.is_plain, mapping.file_prefix)) return true;
    // A layer's true bias has one dimension.
    const bool is_bias = name.ends_with(".bias") && entry.shape.size() == 1;
    return (is_derived_buffer(name) && !is_bias) || is_optional_weight(name);
  }

  const WeightFiles& files_;
  const LoadWeightsOptions& options_;
  std::vector<NamedTensor> targets_;
  std::set<const c10::TensorImpl*> parameters_;
  bool has_adapter_ = false;
  bool is_adapter_ = false;
};

}  // namespace

std::vector<std::string> Matching::misfits() const {
  std::vector<std::string> all;
  for (const Pair& pair : pairs) {
    if (!pair.misfit.empty()) all.push_back(pair.misfit);
  }
  return all;
}

Matching match_names(const ModelView& model, const WeightFiles& files,
                     const LoadWeightsOptions& options) {
  const Matcher matcher(model, files, options);
  Matching best = matcher.match({});
  if (best.count_differences() == 0) return best;
  for (const NameMapping& mapping : matcher.mappings()) {
    Matching other = matcher.match(mapping);
    // Never at the price of pairs, since whatever is outside a prefix counts as harmless.
    if (other.pairs.size() > best.pairs.size() ||
        (other.pairs.size() == best.pairs.size() && mapping.file_prefix.empty() &&
         other.count_differences() < best.count_differences())) {
      best = std::move(other);
    }
  }
  return best;
}

}  // namespace lockstep::detail
