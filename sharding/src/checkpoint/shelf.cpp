#include "sharding/src/checkpoint/shelf.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <optional>
#include <random>

#include <fmt/format.h>

#include "comm/src/text.h"
#include "sharding/src/checkpoint/manifest.h"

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
std::optional<std::vector<std::string>> own_rank_files(const fs::path& checkpoint) {
  if (!is_real_folder(checkpoint)) return std::nullopt;
  try {
    std::vector<std::string> files(Manifest::read(checkpoint).rank_files.size());
    for (std::int64_t rank = 0; rank < std::ssize(files); ++rank)
      files[rank] = Manifest::rank_file(rank);
    return files;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::string Shelf::Item::name() const {
  return fmt::format("step-{:08}{}", step, repeat == 0 ? "" : fmt::format(".{}", repeat));
}

std::vector<Shelf::Item> Shelf::list() const {
  if (own_rank_files(folder_)) {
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

std::string Shelf::begin_draft(std::int64_t step) const {
  for (const Item& item : list()) {
    if (item.step <= step || damaged_.contains(item)) continue;
    throw Error(fmt::format(
        "expected a step of {} or more, since there is '{}', got {}. Call resume() first, or save "
        "to another folder.",
        item.step, (folder_ / item.name()).string(), step));
  }
  for (const std::string& name : names_in(folder_)) {
    if (name.starts_with(kDraftPrefix)) discard_draft(name);
  }
  // A name that was never used, so that a rank which finds it has found this very folder.
  std::random_device random;
  std::string draft = fmt::format("{}{:08x}{:08x}", kDraftPrefix, random(), random());
  make_folder(folder_ / draft);
  return draft;
}

void Shelf::discard_draft(const std::string& draft) const {
  if (!is_real_folder(folder_ / draft)) return;
  std::vector<std::string> files = names_in(folder_ / draft);
  std::erase_if(files, [](const std::string& name) {
    return name != Manifest::rank_file(number_after("rank-", name));
  });
  remove_own(folder_ / draft, std::move(files));
}

std::string Shelf::publish(const std::string& draft, std::int64_t step) {
  const std::vector<Item> items = list();
  const auto last = std::ranges::find(items, step, &Item::step);
  const Item item{step, last == items.end() ? 0 : last->repeat + 1};
  rename_folder(folder_ / draft, folder_ / item.name());
  damaged_.erase(item);
  return item.name();
}

void Shelf::prune(std::int64_t step, std::int64_t keep) const {
  try {
    std::set<std::int64_t> kept;
    for (const Item& item : list()) {
      auto files = item.step <= step ? own_rank_files(folder_ / item.name()) : std::nullopt;
      if (!files) continue;
      if (std::ssize(kept) == keep || kept.contains(item.step)) {
        remove_own(folder_ / item.name(), std::move(*files));
      } else if (!damaged_.contains(item)) {
        kept.insert(item.step);
      }
    }
  } catch (const Error& error) {
    notify(fmt::format("older checkpoints were not removed: {}", error.what()));
  }
}

}  // namespace lockstep::detail
