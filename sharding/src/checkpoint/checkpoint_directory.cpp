#include "sharding/src/checkpoint/checkpoint_directory.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <mutex>
#include <ranges>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

constexpr std::string_view kDraftPrefix = ".lockstep-draft-";

/// The number after the first `prefix` in `text`, or else 0. A caller formats it again and
/// compares.
std::int64_t number_after(std::string_view prefix, std::string_view text) {
  const std::size_t start = text.find(prefix);
  std::uint64_t number = 0;
  if (start != std::string_view::npos) {
    std::from_chars(text.data() + start + prefix.size(), text.data() + text.size(), number);
  }
  return number < INT64_MAX ? static_cast<std::int64_t>(number) : 0;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error(fmt::format("cannot list '{}': {}. Check the path and its permissions.",
                            folder.string(), error.message()));
  }
  return names;
}

bool is_real_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

/// Removes the named files and the manifest, and the folder if nothing else is in it. The manifest
/// goes last, so that a removal that is cut short is finished by the next.
void remove_own(const fs::path& folder, std::vector<std::string> files) {
  files.emplace_back(Manifest::kModelFile);
  files.emplace_back(Manifest::kFile);
  for (const std::string& file : files) {
    if (unlink((folder / file).c_str()) == 0 || errno == ENOENT) continue;
    const std::string reason = std::generic_category().message(errno);
    return notify(fmt::format("cannot remove '{}': {}. Remove it yourself.",
                              (folder / file).string(), reason));
  }
  rmdir(folder.c_str());
}

/// Only a manifest that matches its checksum shows that a folder is ours.
std::optional<Manifest> valid_manifest(const fs::path& checkpoint) {
  if (!is_real_folder(checkpoint)) return std::nullopt;
  try {
    return Manifest::read(checkpoint);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Whatever is remembered of it, only what its manifest lists now is removed.
void remove_checkpoint(const fs::path& checkpoint) {
  const std::optional<Manifest> manifest = valid_manifest(checkpoint);
  if (!manifest) return;
  std::vector<std::string> files(manifest->rank_files.size());
  for (std::int64_t rank = 0; rank < std::ssize(files); ++rank)
    files[rank] = Manifest::rank_file(rank);
  remove_own(checkpoint, std::move(files));
}

/// Lower is better; unset for a checkpoint that does not compete.
std::optional<double> rank_of(const Manifest::Retention& retention, const KeepBest& best) {
  if (!retention.score || retention.score->name != best.value || retention.is_finite == false)
    return std::nullopt;
  return best.lowest ? retention.score->value : -retention.score->value;
}

/// The runs that this process has begun or resumed, for a program that makes a new `Checkpoints`
/// for each save.
struct KnownRuns {
  struct Entry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> model;
    std::shared_ptr<CheckpointDirectory::Lineage> lineage;
  };
  std::mutex mutex;
  std::map<std::pair<fs::path, const c10::TensorImpl*>, Entry> entries;
  /// The checkpoints that this process has written, and not removed.
  std::set<fs::path> written;
};

KnownRuns& known_runs() {
  // Never destroyed, since a save may end in the background as the process does.
  static auto* const instance = new KnownRuns;
  return *instance;
}

}  // namespace

CheckpointDirectory::CheckpointDirectory(fs::path folder, const at::Tensor& model)
    : folder_(std::move(folder)) {
  const std::scoped_lock lock(known_runs().mutex);
  auto& entries = known_runs().entries;
  std::erase_if(entries, [](const auto& item) { return item.second.model.expired(); });
  const KnownRuns::Entry fresh{decltype(fresh.model)(model.getIntrusivePtr()),
                               std::make_shared<Lineage>()};
  lineage_ =
      entries.try_emplace({folder_, model.unsafeGetTensorImpl()}, fresh).first->second.lineage;
}

void CheckpointDirectory::continue_run(const std::string& run, const Item& newest) {
  lineage_->run = run;
  lineage_->newest = newest;
}

std::string CheckpointDirectory::Item::name() const {
  return fmt::format("step-{:08}{}", step, repeat == 0 ? "" : fmt::format(".{}", repeat));
}

std::vector<CheckpointDirectory::Item> CheckpointDirectory::list() const {
  if (valid_manifest(folder_)) {
    throw Error(
        fmt::format("expected the folder of a run, got '{}', which is one checkpoint. Put it into "
                    "a folder, under a name such as step-00001000, and pass that folder.",
                    folder_.string()));
  }
  std::vector<Item> items;
  for (const std::string& name : names_in(folder_)) {
    const Item item{number_after("step-", name), number_after(".", name)};
    if (item.name() == name) items.push_back(item);
  }
  std::ranges::sort(items, std::greater());
  return items;
}

std::vector<CheckpointDirectory::Item> CheckpointDirectory::list_by(const KeepBest& best) const {
  std::map<std::pair<double, Item>, Item> ranked;
  for (const Item& item : list()) {
    const std::optional<Manifest> manifest = valid_manifest(folder_ / item.name());
    if (const auto rank = manifest ? rank_of(manifest->retention, best) : std::nullopt)
      ranked.emplace(std::pair(*rank, item), item);
  }
  const auto items = std::views::values(ranked);
  return {items.begin(), items.end()};
}

CheckpointDirectory::Stamp CheckpointDirectory::stamp() const {
  std::error_code ignored;
  // The time alone is too coarse to tell this process's saves apart.
  return {fs::last_write_time(folder_, ignored), lock_->saves};
}

void CheckpointDirectory::catch_up() {
  if (known_at_ == stamp()) return;
  std::map<Item, Known, std::greater<>> known;
  for (const Item& item : list()) {
    known[item] = known_[item];
    const std::scoped_lock lock(known_runs().mutex);
    if (item > lineage_->newest && !known_runs().written.contains(folder_ / item.name()))
      lineage_->foreign.insert(item);
  }
  known_ = std::move(known);
  for (const std::string& name : names_in(folder_)) {
    if (name.starts_with(kDraftPrefix)) discard_draft(name);
  }
}

std::string CheckpointDirectory::begin_draft(std::int64_t step) {
  // Before a lock file goes into what may be no run's folder.
  if (!lock_) std::ignore = list();
  lock_ = FolderLock::take(folder_);
  catch_up();
  known_at_.reset();
  for (const auto& [item, known] : known_) {
    if (item.step <= step) break;
    if (damaged_.contains(item)) continue;
    throw Error(fmt::format(
        "expected a step of {} or more, since there is '{}', got {}. Call resume() first, or save "
        "to another folder.",
        item.step, (folder_ / item.name()).string(), step));
  }
  // A name that was never used, so that a rank which finds it has found this very folder.
  std::string draft = std::string(kDraftPrefix) + unique_suffix();
  make_folder(folder_ / draft);
  return draft;
}

void CheckpointDirectory::discard_draft(const std::string& draft) const {
  if (!is_real_folder(folder_ / draft)) return;
  std::vector<std::string> files = names_in(folder_ / draft);
  std::erase_if(files, [](const std::string& name) {
    return name != Manifest::rank_file(number_after("rank-", name));
  });
  remove_own(folder_ / draft, std::move(files));
}

std::string CheckpointDirectory::publish(const std::string& draft, Manifest& manifest) {
  Item item{manifest.step, 0};
  const auto last = known_.lower_bound({item.step, INT64_MAX});
  if (last != known_.end() && last->first.step == item.step) item.repeat = last->first.repeat + 1;
  manifest.retention.run = lineage_->run.value_or(item.name());
  manifest.write(folder_ / draft);
  rename_folder(folder_ / draft, folder_ / item.name());
  ++lock_->saves;
  continue_run(manifest.retention.run, item);
  known_[item] = {true, manifest.retention};
  damaged_.erase(item);
  const std::scoped_lock lock(known_runs().mutex);
  known_runs().written.insert(folder_ / item.name());
  return item.name();
}

void CheckpointDirectory::prune(std::int64_t step, std::int64_t keep,
                                const std::optional<KeepBest>& best) {
  std::vector<Item> surplus;
  std::optional<std::pair<double, Item>> leader;
  std::int64_t kept = 0;
  std::int64_t oldest_kept = -1;
  bool has_finite = false;
  for (auto& [item, known] : known_) {
    if (!std::exchange(known.was_read, true)) {
      if (const auto manifest = valid_manifest(folder_ / item.name()))
        known.retention = manifest->retention;
    }
    if (item.step > step || !known.retention || known.retention->run != lineage_->run ||
        lineage_->foreign.contains(item))
      continue;
    const bool is_intact = !damaged_.contains(item);
    const bool is_last_finite = is_intact && !has_finite && known.retention->is_finite != false;
    has_finite = has_finite || (is_intact && known.retention->is_finite == true);
    const auto rank = best && is_intact ? rank_of(*known.retention, *best) : std::nullopt;
    if (rank && (!leader || *rank <= leader->first)) leader = {*rank, item};
    if (kept == keep || item.step == oldest_kept) {
      if (!is_last_finite) surplus.push_back(item);
    } else if (is_intact) {
      ++kept;
      oldest_kept = item.step;
    }
  }
  try {
    for (const Item& item : surplus) {
      if (leader && item == leader->second) continue;
      remove_checkpoint(folder_ / item.name());
      known_[item].retention.reset();
      if (!fs::exists(folder_ / item.name())) known_.erase(item);
      const std::scoped_lock lock(known_runs().mutex);
      known_runs().written.erase(folder_ / item.name());
    }
    known_at_ = stamp();
  } catch (const std::exception& error) {
    notify(fmt::format("older checkpoints were not removed: {}", error.what()));
  }
}

}  // namespace lockstep::detail
