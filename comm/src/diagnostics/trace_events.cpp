#include "comm/src/diagnostics/trace_events.h"

#include <array>
#include <cmath>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {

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
  for (const Timeline::Interval& interval : measured.intervals()) {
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
    if (interval.bytes > 0) event["args"]["bytes"] = interval.bytes;
    if (!interval.site) continue;
    event["args"]["at"] = describe(*interval.site);
    if (!interval.site->label.empty()) event["args"]["label"] = interval.site->label;
  }
  return events;
}

}  // namespace lockstep::detail
