#include "comm/src/profile.h"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <lockstep/world.h>

#include "comm/internal/errors.h"
#include "comm/internal/files.h"
#include "comm/internal/launcher/profile_json.h"
#include "comm/internal/launcher/variables.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/diagnostics/timeline.h"
#include "comm/src/diagnostics/trace_events.h"

namespace lockstep {
namespace detail {
namespace {

struct ProfileFile {
  fs::path folder;
  int rank;
  OwnerProcess process{};

  static void save_at_exit(int /*status*/, void* argument) {
    const std::unique_ptr<ProfileFile> file(static_cast<ProfileFile*>(argument));
    if (!file->process.is_this_one()) return;
    Timeline& measured = *timeline.load();
    const nlohmann::json content{{"times", measured.times()},
                                 {"events", trace_events(measured, file->rank)}};
    try {
      replace_file(file->folder / fmt::format("{}.json", file->rank),
                   content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    } catch (const std::exception& error) {
      fmt::print(stderr, "lockstep: rank {} could not save its profile: {}\n", file->rank,
                 error.what());
    }
  }
};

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
  on_exit(ProfileFile::save_at_exit, new ProfileFile{folder, world.rank()});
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
