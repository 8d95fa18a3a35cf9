#include "launch/src/doctor/doctor.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <ostream>
#include <system_error>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/files.h"
#include "comm/internal/launcher/link_plan.h"
#include "comm/internal/launcher/verdict.h"
#include "launch/src/doctor/report.h"
#include "launch/src/doctor/survey.h"

namespace lockstep::launch {
namespace {

using namespace detail;

std::string remedy_for(LinkMode mode) {
  if (mode <= LinkMode::nvlink) {
    return "Peer-to-peer will stay off. To mend it, see the IOMMU and ACS hints and update the "
           "driver. If a GPU no longer answers, reset it with nvidia-smi --gpu-reset.";
  }
  if (mode < LinkMode::staging) {
    return "A slower link mode will be used. NCCL_DEBUG=INFO lockstep run PROGRAM shows NCCL's "
           "reasons; "
           "a newer NCCL or driver often helps.";
  }
  return "Even plain copies to and from a GPU fail. Check nvidia-smi and dmesg, and reboot.";
}

class Diagnosis {
 public:
  Diagnosis(const DoctorOptions& options, const DoctorTarget& target)
      : options_(options),
        probes_{target.probe, std::chrono::seconds(options.deadline_seconds)},
        placement_(place_ranks(options.placement, /*usual_ranks=*/1)) {
    if (!survey(probes_, target.root, findings_)) return;
    if (!is_local(placement_)) {
      examine_hosts();
      return;
    }
    gpus_ = findings_.machine.uuids;
    place(static_cast<int>(gpus_.size()));
    if (std::ssize(gpus_) > ranks_) gpus_.resize(ranks_);

    const auto host = try_host_link();
    if (!host || gpus_.empty()) {
      findings_.link = host;
    } else if (std::ssize(gpus_) < ranks_) {
      try_shared_gpus();
    } else {
      LinkPlan start = starting_point();
      check_copies(start.mode);
      if (findings_.copies_are_wrong && start.mode < LinkMode::no_p2p)
        start = {LinkMode::no_p2p, "direct copies are wrong"};
      try_modes_from(start);
      if (!findings_.link) return;
      if (findings_.link->mode != LinkMode::staging) compare_with_staging(*findings_.link);
      keep_verdict(*findings_.link->mode);
    }
  }

  [[nodiscard]] const Findings& findings() const { return findings_; }
  [[nodiscard]] const Placement& hosts() const { return placement_; }

 private:
  [[nodiscard]] const Inventory& inventory() const { return findings_.machine.inventory; }

  std::optional<WorkingLink> try_link(const std::string& name, std::optional<LinkMode> mode,
                                      Settings environment) {
    fmt::print(stderr, "testing: {}\n", name);
    environment["LOCKSTEP_LINK"] = name_of(mode.value_or(LinkMode::staging));
    const ProbeResult result = probes_.run("link", placement_, environment);
    if (!result.child.succeeded) {
      findings_.checks.push_back(
          {.name = name,
           .detail = result.failure(),
           .remedy = mode ? remedy_for(*mode)
                     : is_local(placement_)
                         ? "Check that processes here may share memory, and open each other's "
                           "files in /proc."
                         : "Check that no firewall stands between the hosts. If they have several "
                           "networks, name one with OMPI_MCA_btl_tcp_if_include."});
      return std::nullopt;
    }
    WorkingLink link{.mode = mode,
                     .reason = "there is no GPU",
                     .ranks = ranks_,
                     .timings = result.facts.at("timings").get<Timings>()};
    findings_.checks.push_back(
        {.name = name,
         .ok = true,
         .detail =
             fmt::format("every collective is right, training matches one process, {:.1f} GB/s",
                         link.bytes_per_second() / 1e9)});
    return link;
  }

  void compare_with_staging(WorkingLink& link) {
    // Less is within the noise of one measurement.
    constexpr double kClearGain = 1.1;
    fmt::print(stderr, "testing: staging, beside it\n");
    const ProbeResult result = probes_.run("link", placement_, {{"LOCKSTEP_LINK", "staging"}});
    Comparison& both = findings_.comparison.emplace(link.timings);
    if (!result.child.succeeded || !result.facts.value("is_staged", false)) {
      both.failure = result.failure();
      return;
    }
    both.staging = result.facts.at("timings").get<Timings>();
    for (auto size = both.staging.rbegin(); size != both.staging.rend(); ++size) {
      const auto [bytes, seconds] = *size;
      if (seconds * kClearGain > both.nccl.at(bytes)) return;
      both.staging_from = bytes;
      link.timings[bytes] = seconds;
    }
  }

  std::optional<WorkingLink> try_host_link() {
    return try_link("host", std::nullopt, {{"CUDA_VISIBLE_DEVICES", ""}});
  }

  void place(int gpus_per_host) {
    placement_ = place_ranks(options_.placement, std::max(gpus_per_host, 1));
    if (count_ranks(placement_) == 1) placement_.front().ranks = 2;
    ranks_ = count_ranks(placement_);
  }

  /// A verdict is about one machine, so this stores none.
  void examine_hosts() {
    const std::optional<HostsSurvey> found = survey_hosts(probes_, placement_, findings_);
    if (!found) return;
    place(found->gpus_per_host);
    const auto host = try_host_link();
    if (!host || found->gpus_per_host == 0) {
      findings_.link = host;
      return;
    }
    try_modes_from({found->mode, "it is the lowest of the hosts' own plans"});
    if (findings_.link && findings_.link->mode > found->mode) {
      findings_.notes.push_back(fmt::format("For jobs on these hosts, export LOCKSTEP_LINK={}.",
                                            name_of(*findings_.link->mode)));
    }
  }

  void try_shared_gpus() {
    findings_.link = try_link("staging", LinkMode::staging, {{"LOCKSTEP_SHARE_GPUS", "1"}});
    if (!findings_.link) return;
    findings_.link->reason = fmt::format("{} ranks share {} GPU{}, which takes --share-gpus",
                                         ranks_, gpus_.size(), gpus_.size() == 1 ? "" : "s");
  }

  void check_copies(LinkMode mode) {
    // A direct copy over a path that is not trusted can wedge a card. The copies go between all
    // GPUs, and `mode` speaks only for those that have a rank.
    const bool is_trusted = mode == LinkMode::direct && gpus_ == findings_.machine.uuids;
    if (!options_.try_p2p && !is_trusted &&
        paths_among(inventory(), findings_.machine.uuids).contains(PeerPath::p2p)) {
      findings_.notes.emplace_back(
          "Direct copies between the GPUs were not tested, since they use peer-to-peer. --try-p2p "
          "tests both.");
      return;
    }
    fmt::print(stderr, "testing: direct copies\n");
    const ProbeResult result = probes_.run("copies");
    const auto wrong = result.facts.value("wrong", std::vector<std::string>{});
    findings_.copies_are_wrong = !result.child.succeeded || !wrong.empty();
    Check check{.name = "direct copies", .ok = true, .detail = "right between each pair, each way"};
    if (findings_.copies_are_wrong) {
      check = {
          .name = check.name,
          .detail = wrong.empty() ? result.failure()
                                  : fmt::format("wrong data from {}", fmt::join(wrong, ", ")),
          .remedy =
              "Lockstep makes no such copy, but .to() from one GPU to another does: go by "
              "way of the CPU. To mend it, see the IOMMU and ACS hints and update the driver."};
    }
    findings_.checks.push_back(std::move(check));
  }

  /// The fastest mode that may be tried.
  LinkPlan starting_point() {
    LinkPlan plan = cautious_plan(inventory(), gpus_);
    const StoredVerdict earlier = load_verdict(inventory(), gpus_);
    if (!earlier.note.empty())
      findings_.notes.emplace_back("An earlier verdict was stale or damaged, and was ignored.");
    if (earlier.mode && *earlier.mode < plan.mode) {
      plan = {*earlier.mode, "an earlier run proved it"};
      // If that mode wedges a card now, this run may not get to store a safer one.
      std::error_code ignored;
      fs::remove(verdict_path(inventory()), ignored);
    }
    const std::set paths = paths_among(inventory(), gpus_);
    if (options_.try_p2p && (paths.contains(PeerPath::p2p) || paths.contains(PeerPath::nvlink)))
      plan = {LinkMode::direct, "peer-to-peer has been proved"};
    return plan;
  }

  /// Whether there is any point in trying a mode.
  bool applies(LinkMode mode) {
    if (mode == LinkMode::nvlink && !paths_among(inventory(), gpus_).contains(PeerPath::nvlink))
      return false;
    if (!lacks_shared_memory(inventory(), mode, gpus_)) return true;
    findings_.checks.push_back({.name = std::string(name_of(mode)),
                                .detail = fmt::format("not tried: /dev/shm has only {} MB free",
                                                      inventory().free_shm_bytes >> 20),
                                .remedy = shared_memory_remedy(gpus_.size())});
    return false;
  }

  void try_modes_from(const LinkPlan& start) {
    for (auto step = static_cast<int>(start.mode);
         !findings_.link && step <= static_cast<int>(LinkMode::staging); ++step) {
      const auto mode = static_cast<LinkMode>(step);
      if (applies(mode)) findings_.link = try_link(std::string(name_of(mode)), mode, {});
    }
    if (!findings_.link) return;
    WorkingLink& link = *findings_.link;
    link.reason = link.mode == start.mode ? start.reason : "the faster link modes failed";
    if (link.mode == LinkMode::staging)
      findings_.notes.emplace_back("Programs that use NCCL directly will not work here.");
    else
      link.settings = without_users(settings_for(*link.mode, inventory().has_infiniband));
  }

  void keep_verdict(LinkMode mode) {
    // What passed is then not the mode itself, which could be unsafe without those settings.
    if (user_overrides_link_mode()) {
      findings_.notes.emplace_back(
          "Your own NCCL settings applied to every link mode, so no verdict was "
          "stored. Unset them to let Lockstep choose.");
      return;
    }
    try {
      store_verdict(inventory(), gpus_, mode,
                    findings_.comparison ? findings_.comparison->staging_from : std::nullopt);
      findings_.notes.push_back(
          fmt::format("Lockstep will use this from now on: it is stored in {}.",
                      verdict_path(inventory()).string()));
    } catch (const std::exception& error) {
      findings_.notes.push_back(
          fmt::format("The verdict could not be stored ({}). Set XDG_CACHE_HOME "
                      "to a writable folder, or export LOCKSTEP_LINK={}.",
                      error.what(), name_of(mode)));
    }
  }

  DoctorOptions options_;
  Probes probes_;
  Findings findings_;
  std::vector<std::string> gpus_;
  Placement placement_;
  int ranks_ = 0;
};

}  // namespace

int doctor(const DoctorOptions& options, const DoctorTarget& target, std::ostream& out) {
  const Diagnosis diagnosis(options, target);
  const Findings& findings = diagnosis.findings();
  out << report_text(findings);
  if (options.json) out << report_json(findings) << '\n';
  if (!options.report.empty()) {
    detail::replace_file(std::filesystem::absolute(options.report),
                         bug_report(findings, target.version, diagnosis.hosts()));
    fmt::print(stderr, "The report is in {}.\n", options.report);
  }
  if (!out.flush())
    throw std::system_error(errno, std::generic_category(), "cannot write the findings");
  return findings.ok() ? 0 : findings.link ? 2 : 1;
}

}  // namespace lockstep::launch
