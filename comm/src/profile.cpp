#include <array>
#include <cmath>

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <lockstep/world.h>

#include "comm/internal/errors.h"
#include "comm/internal/files.h"
#include "comm/internal/launcher/profile_json.h"
#include "comm/internal/launcher/variables.h"
#include "comm/internal/text.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/diagnostics/timeline.h"
#include "comm/src/world_start.h"

namespace lockstep {
namespace detail {
namespace {

/// In Chrome's trace format, with the rank as a process.
nlohmann::json trace_events(Timeline& measured, int rank) {
  using Json = nlohmann::json;
  constexpr std::array kCategories{"loading",  "fetching", "waiting", "blocked",
                                   "transfer", "transfer", "step"};
  constexpr std::array kTracks{"steps", "time lost", "transfers on the host",
                               "transfers on the GPU"};
  constexpr std::array kTrackOfKind{1, 1, 1, 1, 2, 3, 0};
  Json events = Json::array();
  const auto name = [&](const char* what, int track, const std::string& text) {
    events.push_back(
        {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", track}, {"args", {{"name", text}}}});
  };
  name("process_name", 0, fmt::format("rank {}", rank));
  for (int track = 0; track < std::ssize(kTracks); ++track)
    name("thread_name", track, kTracks.at(track));
  // Viewers drop events that overlap on one track, as the transfers of two groups may.
  std::array<std::int64_t, kTracks.size()> ends{};
  for (const Interval& interval : measured.intervals()) {
    const int track = kTrackOfKind.at(interval.kind);
    const std::int64_t begin =
        std::max<std::int64_t>(std::llround(interval.begin * 1e6), ends.at(track));
    ends.at(track) = std::max<std::int64_t>(std::llround(interval.end * 1e6), begin);
    Json& event = events.emplace_back(Json{{"ph", "X"},
                                           {"name", interval.name},
                                           {"cat", kCategories.at(interval.kind)},
                                           {"pid", rank},
                                           {"tid", track},
                                           {"ts", begin},
                                           {"dur", ends.at(track) - begin}});
    const bool is_transfer = interval.kind > Span::blocked && interval.kind != Span::end_of_step;
    if (is_transfer && interval.amount > 0) event["args"]["bytes"] = std::llround(interval.amount);
    if (!interval.site) continue;
    event["args"]["at"] = describe(*interval.site);
    if (!interval.site->label.empty()) event["args"]["label"] = interval.site->label;
  }
  return events;
}

void save_profile(const fs::path& folder, int rank) {
  Timeline& measured = *timeline.load();
  const nlohmann::json content{{"times", measured.times()},
                               {"events", trace_events(measured, rank)}};
  try {
    replace_file(folder / fmt::format("{}.json", rank),
                 content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  } catch (const std::exception& error) {
    fmt::print(stderr, "lockstep: rank {} could not save its profile: {}\n", rank, error.what());
  }
}

}  // namespace

void start_profile_if_asked(GroupImpl& world) {
  const std::string folder = variable(kProfileVariable);
  if (folder.empty() || variable("WORLD_SIZE") != std::to_string(world.size())) return;
  // Neither a later World nor a child is to start another.
  unsetenv(kProfileVariable);
  // Machines agree on a moment as well as an exchange lets them, and a machine has one clock.
  std::ignore = world.bootstrap().all_gather(0);
  const auto origin = world.node()->bootstrap().all_gather(Timeline::Clock::now()).front();
  Timeline::start(world.device(), origin);
  at_own_exit([folder, rank = world.rank()](int /*status*/) { save_profile(folder, rank); });
}

}  // namespace detail

Profile World::profile(CallSite site) const {
  using namespace detail;
  constexpr std::int64_t kFields = sizeof(StepTimes) / sizeof(double);
  Timeline& measured = Timeline::start(device());
  measured.catch_up();
  RankTimes own = measured.times();
  std::vector<RankTimes> all;
  for (const at::Tensor& times : detail::gather_ragged(
           GroupAccess::state(*this), {.operation = "profile", .site = std::move(site)},
           at::from_blob(own.data(), {std::ssize(own), kFields}, at::kDouble))) {
    const auto* const first = static_cast<const StepTimes*>(times.const_data_ptr());
    all.emplace_back(first, first + times.size(0));
  }
  return summarize(all);
}

}  // namespace lockstep
