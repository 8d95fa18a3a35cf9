#include "launch/src/run/profile.h"

#include <cstdlib>
#include <fstream>

#include <fmt/format.h>

#include "comm/internal/files.h"
#include "comm/internal/launcher/profile_json.h"
#include "comm/internal/text.h"

namespace lockstep::launch {
namespace {

using namespace detail;

std::string summary_json(const Profile& profile) {
  using Json = nlohmann::ordered_json;
  Json summary{{"steps", profile.steps},
               {"step_seconds", profile.step_seconds},
               {"bytes_per_second", profile.bytes_per_second},
               {"slowest_rank", profile.slowest_rank ? Json(*profile.slowest_rank) : Json()},
               {"bottleneck", name_of(profile.bottleneck)},
               {"advice", profile.advice}};
  for (const RankProfile& rank : profile.ranks) {
    summary["ranks"].push_back({{"compute", rank.compute},
                                {"loading", rank.loading},
                                {"waiting", rank.waiting},
                                {"communication", rank.communication},
                                {"fetching", rank.fetching},
                                {"arrives_last", rank.arrives_last}});
  }
  return summary.dump(2) + '\n';
}

}  // namespace

ProfileFolder::ProfileFolder(const std::string& folder)
    : folder_(folder), parts_(fs::absolute(folder_) / (".ranks-" + unique_suffix())) {
  std::error_code error;
  fs::create_directories(parts_, error);
  if (error) throw std::system_error(error, "cannot make the profile's folder " + folder);
  setenv(kProfileVariable, parts_.c_str(), /*overwrite=*/1);
}

ProfileFolder::~ProfileFolder() {
  std::error_code ignored;
  fs::remove_all(parts_, ignored);
}

void ProfileFolder::report(int ranks) const try {
  const auto part_of = [&](int rank) { return parts_ / fmt::format("{}.json", rank); };
  std::vector<int> missing;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!fs::exists(part_of(rank))) missing.push_back(rank);
  }
  if (!missing.empty()) {
    return notify(fmt::format(
        "no profile was written, since {} left none. A rank must make a World or use the back end "
        "\"lockstep\", end without being killed, and see the folder {}.",
        describe_ranks(missing), folder_.string()));
  }

  std::vector<RankTimes> times;
  DraftFile trace = DraftFile::beside(folder_ / "trace.json");
  // One rank at a time, so that the memory does not grow with their number.
  for (int rank = 0; rank < ranks; ++rank) {
    const auto part = nlohmann::json::parse(std::ifstream(part_of(rank)));
    times.push_back(part.at("times").get<RankTimes>());
    const std::string events = part.at("events").dump();
    trace.append(rank == 0 ? R"({"traceEvents":[)" : ",\n");
    trace.append(std::string_view(events).substr(1, events.size() - 2));
  }
  trace.append("]}\n");
  trace.publish(folder_ / "trace.json");
  const Profile profile = summarize(times);
  replace_file(folder_ / "summary.json", summary_json(profile));
  fmt::print(stderr, "lockstep: the profile is in {}. {}", folder_.string(), profile.table);
} catch (const std::exception& error) {
  // The exit status is the job's.
  notify(fmt::format("the profile could not be written: {}", error.what()));
}

}  // namespace lockstep::launch
