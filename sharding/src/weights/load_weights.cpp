#include <algorithm>
#include <optional>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "sharding/src/checkpoint/staged_weights.h"
#include "sharding/src/reducer/drift.h"
#include "sharding/src/weights/matching.h"
#include "sharding/src/weights/names.h"
#include "sharding/src/weights/weights.h"

namespace lockstep {
namespace {

using namespace detail;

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

/// Returns why the model cannot take the file; empty if it can.
std::string stage_files(const fs::path& path, const ModelView& model,
                        const LoadWeightsOptions& options, StagedWeights& weights,
                        std::string& note) {
  const WeightFiles files(path);
  const Matching matching = match_names(model, files, options);
  std::vector<std::string> misfits(matching.pairs.size());
  std::ranges::transform(matching.pairs, misfits.begin(), &Matching::Pair::misfit);
  std::erase(misfits, "");
  if (misfits.empty() && matching.count_differences() == 0) {
    for (const Matching::Pair& pair : matching.pairs) {
      const auto [file, entry] = files.tensors().at(pair.source);
      misfits.push_back(weights.add(pair.target, *file, *entry));
    }
    std::erase(misfits, "");
  }
  if (!misfits.empty() || matching.count_differences() > 0)
    return explain_differences(model, files, options, matching, misfits);
  if (!matching.notes.empty()) {
    note = fmt::format("loaded {} tensors from '{}'. {}", matching.pairs.size(),
                       files.path().string(), fmt::join(matching.notes, " "));
  }
  return {};
}

}  // namespace

void detail::load_weights(const fs::path& path, const ModelView& model, const Group& ranks,
                          const LoadWeightsOptions& options, CallSite site) {
  CheckedGroup& group = CheckedGroup::of(ranks);
  CollectiveCall call{.operation = "load_weights", .site = std::move(site)};
  StagedWeights weights;
  std::string differences;
  std::string note;
  call.attempt([&] {
    try {
      differences = stage_files(path, model, options, weights, note);
    } catch (const DamagedFile& error) {
      call.set_error(fmt::format("{} Give every rank whole safetensors files.", error.what()));
    }
  });
  // Not as the call's error, whose length is limited.
  if (const auto first = first_text(group, call, differences)) {
    throw_error({.ranks = {first->rank}, .call = call.describe(), .cause = first->text});
  }
  const std::string difference =
      describe_drift(group, "tensor", find_drifted(group, call, weights.values()));
  if (!have_same_hash(group, call, std::hash<std::string>{}(path.string()))) {
    // The ranks may be an ensemble.
    if (const auto first = first_text(group, call, difference); first && group.rank() == 0) {
      notify(
          fmt::format("rank {}, in {}: {} The ranks read different files. Unless that is meant, "
                      "one is a stale copy; if it is, pass world.split_every(1).",
                      first->rank, call.describe(), first->text));
    }
  } else if (!difference.empty()) {
    call.set_error(fmt::format(
        "{} This rank's '{}' is a stale copy, or another file. Give all ranks the same, or pass "
        "world.split_every(1) if each is to load its own.",
        difference, path.string()));
  }
  group.check(call);
  weights.commit();
  if (!note.empty() && group.rank() == 0) notify(note);
}

void load_weights(const std::filesystem::path& file, const torch::nn::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  detail::load_weights(file, ModelView::of(model), group, options, std::move(site));
}

void load_weights(const std::filesystem::path& file, const torch::jit::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  detail::load_weights(file, ModelView::of(model), group, options, std::move(site));
}

}  // namespace lockstep
