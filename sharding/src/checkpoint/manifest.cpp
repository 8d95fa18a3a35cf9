#include "sharding/src/checkpoint/manifest.h"

#include <fmt/format.h>

#include "sharding/src/checkpoint/untrusted_json.h"

namespace lockstep::detail {
namespace {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

constexpr std::string_view kFormat = "lockstep-checkpoint";
constexpr std::int64_t kVersion = 2;
constexpr std::int64_t kMostBytes = 100'000'000;

/// The file ends with its own checksum, which covers all that comes before it.
constexpr std::size_t kTrailerBytes = 12;
std::uint32_t crc32_of(std::string_view body) {
  Fingerprint fingerprint;
  fingerprint.add(body);
  return fingerprint.crc32;
}
std::string trailer_for(std::uint32_t crc32) {
  return fmt::format("{:08x}\"\n}}\n", crc32);
}

OrderedJson json_of(const Fingerprint& file) {
  return {{"bytes", file.bytes}, {"crc32", file.crc32}};
}

Fingerprint fingerprint_in(const Json& json) {
  return {count_in(json.at("bytes")),
          static_cast<std::uint32_t>(count_in(json.at("crc32"), UINT32_MAX))};
}

OrderedJson json_of(const Manifest::Optimizer& optimizer) {
  OrderedJson groups = OrderedJson::array();
  for (const Manifest::ParameterGroup& group : optimizer.groups) {
    groups.push_back({{"options", group.options}, {"parameters", group.parameters}});
  }
  return {{"algorithm", optimizer.algorithm}, {"packed", optimizer.is_packed}, {"groups", groups}};
}

Manifest::Optimizer optimizer_in(const Json& json) {
  Manifest::Optimizer optimizer{.algorithm = json.at("algorithm").get<std::string>()};
  for (const Json& item : array_in(json.at("groups"))) {
    Manifest::ParameterGroup& group = optimizer.groups.emplace_back();
    item.at("options").get_to(group.options);
    item.at("parameters").get_to(group.parameters);
  }
  return optimizer;
}

void read_version_2(const Json& json, Manifest& manifest) {
  manifest.retention = {json.at("run").get<std::string>(), json.at("finite").get<bool>()};
  if (const Json& score = json.at("score"); !score.is_null())
    manifest.retention.score = {score.at("name").get<std::string>(),
                                score.at("value").get<double>()};
  for (std::size_t i = 0; i < manifest.optimizers.size(); ++i)
    manifest.optimizers[i].is_packed = json.at("optimizers").at(i).at("packed").get<bool>();
  for (const Json& item : array_in(json.at("objects")))
    manifest.objects.push_back(
        {item.at("name").get<std::string>(), item.at("per_rank").get<bool>()});
  json.at("frozen").get_to(manifest.frozen);
  json.at("toggled").get_to(manifest.toggled);
  manifest.evaluating = json.value("evaluating", manifest.evaluating);
  json.at("omitted").get_to(manifest.omitted);
  json.at("initial").get_to(manifest.initial);
}

Manifest manifest_in(const Json& json) {
  Manifest manifest{.version = count_in(json.at("version")),
                    .step = count_in(json.at("step")),
                    .epoch = count_in(json.at("epoch")),
                    .batch = count_in(json.at("batch"))};
  for (const auto& [name, value] : object_in(json.at("sampler"))) {
    manifest.sampler[name] = value.get_ref<const Json::number_unsigned_t&>();
  }
  for (const Json& item : array_in(json.at("optimizers")))
    manifest.optimizers.push_back(optimizer_in(item));
  for (const Json& item : array_in(json.at("scheduler_steps"))) {
    manifest.scheduler_steps.push_back(static_cast<unsigned>(count_in(item, UINT32_MAX)));
  }
  for (const Json& item : array_in(json.at("loss_scales"))) {
    auto& state = manifest.loss_scales.emplace_back();
    if (!item.is_null()) state = {item.at("scale").get<double>(), count_in(item.at("good_steps"))};
  }
  if (manifest.version >= 2) read_version_2(json, manifest);
  const Json& files = json.at("files");
  manifest.model_file = fingerprint_in(files.at(std::string(Manifest::kModelFile)));
  const std::int64_t ranks = count_in(json.at("ranks"));
  if (ranks == 0) throw std::invalid_argument("expected at least one rank, got 0");
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    manifest.rank_files.push_back(fingerprint_in(files.at(Manifest::rank_file(rank))));
  }
  return manifest;
}

}  // namespace

std::string Manifest::rank_file(std::int64_t rank) {
  return fmt::format("rank-{:05}.safetensors", rank);
}

Manifest Manifest::read(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kFile;
  const ExistingFile file(path);
  if (file.size() > kMostBytes) throw DamagedFile(path, "it is too long for a manifest");
  const std::string text = file.read(0, file.size());
  return interpret_json(path, text, [&](const Json& json) {
    if (json.at("format").get_ref<const std::string&>() != kFormat) {
      throw DamagedFile(path, "it is not the manifest of a Lockstep checkpoint");
    }
    // Before the checksum, which a later format may compute in another way.
    const std::int64_t version = count_in(json.at("version"));
    if (version > kVersion) {
      throw Error(
          fmt::format("expected format version {} or older, got {} in '{}'. Use a newer Lockstep.",
                      kVersion, version, path.string()));
    }
    // A text with the two keys above is longer than the trailer.
    const std::uint32_t crc32 =
        crc32_of(std::string_view(text).substr(0, text.size() - kTrailerBytes));
    if (!text.ends_with(trailer_for(crc32)))
      throw DamagedFile(path, "it does not match its checksum");
    Manifest manifest = manifest_in(json);
    manifest.crc32 = crc32;
    return manifest;
  });
}

void Manifest::write(const fs::path& checkpoint) const {
  OrderedJson json{{"format", kFormat},
                   {"version", kVersion},
                   {"run", retention.run},
                   {"finite", retention.is_finite.value()},
                   {"score", nullptr},
                   {"step", step},
                   {"epoch", epoch},
                   {"batch", batch},
                   {"ranks", rank_files.size()},
                   {"sampler", sampler},
                   {"optimizers", OrderedJson::array()},
                   {"scheduler_steps", scheduler_steps},
                   {"loss_scales", OrderedJson::array()},
                   {"objects", OrderedJson::array()},
                   {"frozen", frozen},
                   {"toggled", toggled},
                   {"omitted", OrderedJson::object_t(omitted.begin(), omitted.end())},
                   {"initial", initial}};
  if (retention.score)
    json["score"] = {{"name", retention.score->name}, {"value", retention.score->value}};
  if (!evaluating.empty()) json["evaluating"] = evaluating;
  for (const Object& object : objects)
    json["objects"].push_back({{"name", object.name}, {"per_rank", object.is_per_rank}});
  for (const Optimizer& optimizer : optimizers) json["optimizers"].push_back(json_of(optimizer));
  for (const auto& state : loss_scales) {
    json["loss_scales"].push_back(
        state ? OrderedJson{{"scale", state->scale}, {"good_steps", state->good_steps}}
              : OrderedJson());
  }
  json["files"][std::string(kModelFile)] = json_of(model_file);
  for (std::int64_t rank = 0; rank < std::ssize(rank_files); ++rank) {
    json["files"][rank_file(rank)] = json_of(rank_files[rank]);
  }
  json["checksum"] = "00000000";

  std::string body;
  try {
    body = json.dump(2) + '\n';
  } catch (const Json::type_error&) {
    throw Error("expected names in UTF-8, got one that is not. Rename that object or parameter.");
  }
  body.resize(body.size() - kTrailerBytes);
  DraftFile file(checkpoint / kFile);
  file.append(body + trailer_for(crc32_of(body)));
  file.publish(checkpoint / kFile);
}

}  // namespace lockstep::detail
