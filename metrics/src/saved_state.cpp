// A metric's state in a checkpoint.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep::detail {
namespace {

std::string settings_of(const MetricStateImpl& impl) {
  return fmt::to_string(fmt::join(impl.config_lines(), "; "));
}

}  // namespace

void require_saved_settings(std::string_view metric, const StateDict& saved,
                            const std::string& settings) {
  const auto entry = saved.find("settings");
  const auto* found = entry == saved.end() ? nullptr : std::get_if<std::string>(&entry->second);
  if (found != nullptr && *found == settings) return;
  throw_locally(fmt::format("{}::load_state_dict", metric),
                fmt::format("expected the state of {:.400}, got that of {:.400}. Give the metric "
                            "the options that it was saved with.",
                            settings, found != nullptr ? *found : "something else"));
}

StateDict save_state(const MetricState& state, const Group& group) {
  score_backlog(state);
  const MetricStateImpl& impl = MetricAccess::impl(state);
  // Bad values must fail the resumed run's `compute`, and not this save.
  MetricState without_faults(impl.name, impl.settings);
  MetricAccess::impl(without_faults).slots = impl.slots;
  const Totals totals =
      group_totals(group, std::array<const MetricState*, 1>{&without_faults}, {}).front();
  const auto fault =
      first_text(CheckedGroup::of(group), {.operation = "state_dict", .site = {}}, impl.fault());

  StateDict saved{{"settings", settings_of(impl)}, {"fault", fault ? fault->text : ""}};
  for (const Slot& slot : impl.slots) {
    if (!slot.is_evidence) saved["state/" + slot.name] = totals.at(slot.name);
  }
  return saved;
}

void load_state(MetricState& state, const StateDict& saved, const Group& group) {
  const MetricStateImpl& impl = MetricAccess::impl(state);
  require_saved_settings(impl.name, saved, settings_of(impl));
  const FillerMark counts(false);
  MetricState loaded = state;
  reset_state(loaded);
  if (group.rank() == 0) {
    for (const Slot& slot : impl.slots) {
      if (!slot.is_evidence)
        loaded.add(slot.name, std::get<at::Tensor>(saved.at("state/" + slot.name)));
    }
    set_error(loaded, std::get<std::string>(saved.at("fault")));
  }
  state = loaded;
}

}  // namespace lockstep::detail
