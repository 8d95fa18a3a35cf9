#include "sharding/src/weights/differences.h"

#include <algorithm>
#include <optional>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "sharding/src/weights/names.h"

namespace lockstep::detail {
namespace {

/// More than any model has, and few enough for a terminal.
constexpr std::size_t kMostNamesInError = 2000;

/// The options with one more `rename`, if some rule matches more names. It is guessed from the
/// first name that is missing, and the leftovers that end as it does.
std::optional<LoadWeightsOptions> with_better_names(const ModelView& model,
                                                    const WeightFiles& files,
                                                    const LoadWeightsOptions& options,
                                                    const Matching& matching) {
  if (matching.missing.empty()) return std::nullopt;
  const std::string& wanted = matching.missing.front();
  for (std::size_t start = 0; start != wanted.npos;) {
    const std::string ending = wanted.substr(start);
    const auto found = std::ranges::find_if(matching.leftover, [&](const std::string& name) {
      return name == ending || name.ends_with('.' + ending);
    });
    if (found != matching.leftover.end()) {
      LoadWeightsOptions better = options;
      better.rename[found->substr(0, found->size() - ending.size())] = wanted.substr(0, start);
      const Matching rest = match_names(model, files, better);
      // One that fills only a part of the module is probably about another.
      const auto is_within = [&](const std::string& name) {
        return start > 0 && name.starts_with(wanted.substr(0, start));
      };
      if (rest.pairs.size() > matching.pairs.size() &&
          std::ranges::none_of(rest.missing, is_within))
        return better;
      break;
    }
    const std::size_t dot = wanted.find('.', start);
    start = dot == wanted.npos ? dot : dot + 1;
  }
  return std::nullopt;
}

/// The shortest starts that cover all that differs, and nothing that loads.
std::set<std::string> starts_to_ignore(const Matching& matching) {
  std::vector<std::string> bad = matching.missing;
  bad.insert(bad.end(), matching.leftover.begin(), matching.leftover.end());
  std::set<std::string> good;
  for (const auto& [target, source, misfit] : matching.pairs) {
    if (misfit.empty()) {
      good.insert({target.name, source});
    } else {
      bad.push_back(target.name);
    }
  }
  std::set<std::string> starts;
  for (const std::string& name : bad) {
    const auto covers_good = [&](const std::string& start) {
      const auto next = good.lower_bound(start);
      return next != good.end() && next->starts_with(start);
    };
    std::size_t dot = name.find('.');
    while (dot != name.npos && covers_good(name.substr(0, dot + 1))) dot = name.find('.', dot + 1);
    starts.insert(quotable(dot == name.npos ? name : name.substr(0, dot + 1)));
  }
  return starts;
}

}  // namespace

std::string explain_differences(const ModelView& model, const WeightFiles& files,
                                const LoadWeightsOptions& options, const Matching& matching,
                                const std::vector<std::string>& misfits) {
  std::string text = fmt::format("expected the model's tensors in '{}', got these differences:",
                                 files.path().string());
  if (!matching.missing.empty()) {
    text += fmt::format("\n  the model has {}, which the file lacks",
                        quote_names(matching.missing, kMostNamesInError));
  }
  if (!matching.leftover.empty()) {
    text += fmt::format("\n  the file has {}, which the model lacks",
                        quote_names(matching.leftover, kMostNamesInError));
  }
  for (const std::string& misfit : misfits) text += "\n  " + misfit;

  if (std::ranges::any_of(matching.leftover, [](const std::string& name) {
        return adapted_module(name).has_value();
      })) {
    return text +
           "\nThe file has a LoRA adapter. Give the model those layers, name the adapter that they "
           "belong to in `adapter`, or merge it in Python with merge_and_unload().";
  }
  const auto better = with_better_names(model, files, options, matching);
  const Matching rest = better ? match_names(model, files, *better) : matching;
  std::vector<std::string> remedies;
  if (std::set<std::string> starts = starts_to_ignore(rest);
      !starts.empty() && !rest.pairs.empty()) {
    starts.insert(options.ignore.begin(), options.ignore.end());
    remedies.push_back(
        fmt::format(fmt::runtime(spelled(".ignore = {{{:n}}}", "ignore=[{:n}]")), starts));
  }
  if (better) {
    std::vector<std::string> rules;
    for (const auto& [from, to] : better->rename)
      rules.push_back(fmt::format(fmt::runtime(spelled("{{{:?}, {:?}}}", "{:?}: {:?}")), from, to));
    remedies.push_back(
        fmt::format("{}{{{}}}", spelled(".rename = ", "rename="), fmt::join(rules, ", ")));
  }
  text += "\nBuild the model that the file is for";
  if (remedies.empty()) return text + '.';
  return text + fmt::format(", or pass `{}{}{}`. What is ignored keeps the values that it has.",
                            spelled("{", ""), fmt::join(remedies, ", "), spelled("}", ""));
}

void require_fitting_files(CheckedGroup& group, CollectiveCall& call,
                           const std::function<std::string()>& compare) {
  std::string differences;
  call.attempt([&] {
    try {
      differences = compare();
    } catch (const DamagedFile& error) {
      call.set_error(fmt::format("{} Give every rank whole safetensors files.", error.what()));
    }
  });
  // Not as the call's error, whose length is limited.
  if (const auto first = first_text(group, call, differences))
    throw_error({.ranks = {first->rank}, .call = call.describe(), .cause = first->text});
}

}  // namespace lockstep::detail
