#include "sharding/src/weights/weight_files.h"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "sharding/src/checkpoint/untrusted_json.h"

namespace lockstep::detail {
namespace {

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

/// The usual names in the order of `from_pretrained`, or else the only candidate.
fs::path weights_in(const fs::path& folder) {
  std::error_code ignored;
  for (const std::string_view name :
       {kModelWeights, {"model.safetensors.index.json"}, kAdapterWeights}) {
    if (fs::exists(fs::symlink_status(folder / name, ignored))) return folder / name;
  }
  std::set<std::string> indexes;
  std::set<std::string> files;
  std::set<std::string> pickles;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;
    if (name.ends_with(kIndexSuffix)) indexes.insert(name);
    if (name.ends_with(".safetensors")) files.insert(name);
    if (name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth"))
      pickles.insert(name);
  }
  const std::set<std::string>& candidates = indexes.empty() ? files : indexes;
  if (candidates.size() == 1) return folder / *candidates.begin();
  if (!candidates.empty()) {
    throw DamagedFile(folder, fmt::format("expected one set of weights, or an index of several "
                                          "files. Name one of {}",
                                          fmt::join(candidates, ", ")));
  }
  throw DamagedFile(folder,
                    pickles.empty()
                        ? "expected model.safetensors or its index in it, got neither"
                        : fmt::format("expected safetensors, got only the pickle {}. Convert "
                                      "it in Python, with from_pretrained and save_pretrained",
                                      *pickles.begin()));
}

}  // namespace

WeightFiles::WeightFiles(const fs::path& path) {
  std::error_code ignored;
  path_ = fs::is_directory(path, ignored) ? weights_in(path) : path;
  if (path_.extension() == ".json") {
    open_index();
    return;
  }
  const TensorFile& file = files_.emplace(path_, path_).first->second;
  for (const auto& [name, entry] : file.entries()) tensors_[name] = {&file, &entry};
}

void WeightFiles::open_index() {
  constexpr std::int64_t kMostBytes = 100'000'000;
  const ExistingFile index(path_);
  if (index.size() > kMostBytes) throw DamagedFile(path_, "it is too long for an index");
  interpret_json(path_, index.read(0, index.size()), [&](const nlohmann::json& json) {
    for (const auto& [name, value] : object_in(json.at("weight_map"))) {
      const fs::path shard = value.get<std::string>();
      if (shard != shard.filename()) {
        throw DamagedFile(path_, fmt::format("expected a file beside it for '{}', got '{}'", name,
                                             shard.string()));
      }
      const TensorFile& file = files_.try_emplace(shard, path_.parent_path() / shard).first->second;
      const TensorFile::Entry* entry = file.find(name);
      if (entry == nullptr)
        throw DamagedFile(file.path(), fmt::format("it lacks '{}', which the index lists", name));
      tensors_[name] = {&file, entry};
    }
  });
}

}  // namespace lockstep::detail
