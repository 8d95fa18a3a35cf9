// Weights as people have them. tests/interop does the same with published models.

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <lockstep/weights.h>

#include "sharding/src/checkpoint/safetensors.h"
#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

using Numbers = std::map<std::string, double>;

/// A model with these names, all 0. Those that end in "_ids" are buffers; those that are in no
/// "lora" layer or "head" are frozen.
std::shared_ptr<torch::nn::Module> model_named(const std::vector<std::string>& names) {
  auto root = std::make_shared<torch::nn::Module>();
  for (const std::string& name : names) {
    std::shared_ptr<torch::nn::Module> module = root;
    std::size_t start = 0;
    for (std::size_t dot = 0; (dot = name.find('.', start)) != name.npos; start = dot + 1) {
      const std::string child = name.substr(start, dot - start);
      const auto children = module->named_children();
      module = children.contains(child)
                   ? children[child]
                   : module->register_module(child, std::make_shared<torch::nn::Module>());
    }
    const at::Tensor zero = at::zeros({1, 1}, doubles());
    const bool is_trained = name.find("lora") != name.npos || name.find("head") != name.npos;
    name.ends_with("_ids") ? module->register_buffer(name.substr(start), zero)
                           : module->register_parameter(name.substr(start), zero, is_trained);
  }
  return root;
}

Numbers numbers_in(const torch::nn::Module& model) {
  Numbers numbers;
  for (const auto& item : model.named_parameters()) numbers[item.key()] = item->item<double>();
  return numbers;
}

class Weights : public InFolder {
 protected:
  fs::path write(const fs::path& name, const Numbers& numbers) {
    std::vector<detail::NamedTensor> tensors;
    for (const auto& [key, value] : numbers) tensors.push_back({key, at::full({1, 1}, value)});
    once([&] {
      fs::create_directories((folder / name).parent_path());
      fs::remove(folder / name);
      detail::write_tensors(folder / name, tensors);
    });
    return folder / name;
  }

  /// Expects a model with the names in `expected` to get those numbers, with a note.
  void expect_loaded(const Numbers& file, const Numbers& expected, const std::string& note,
                     const LoadWeightsOptions& options = {}) {
    std::vector<std::string> names;
    for (const auto& [name, value] : expected) names.push_back(name);
    const auto model = model_named(names);
    const fs::path path = write("model.safetensors", file);
    expect_notice([&] { load_weights(path, *model, world(), options); }, note);
    EXPECT_EQ(numbers_in(*model), expected);
  }

  /// Expects an error that changes nothing.
  std::string refusal(const fs::path& path, const std::vector<std::string>& names = {"w"}) {
    const auto model = model_named(names);
    std::string message = error_of([&] { load_weights(path, *model, world()); });
    EXPECT_EQ(numbers_in(*model), numbers_in(*model_named(names)));
    return message;
  }
  std::string refusal_of(const Numbers& file, const std::vector<std::string>& names) {
    return refusal(write("model.safetensors", file), names);
  }
};

TEST_F(Weights, AFolderItsIndexAndItsShards) {
  write("model-00001-of-00002.safetensors", {{"a.w", 1}});
  const fs::path second = write("model-00002-of-00002.safetensors", {{"b.w", 2}});
  EXPECT_THAT(refusal(folder), HasSubstr("Name one of model-00001"));
  const fs::path index = folder / "model.safetensors.index.json";
  const auto list = [&](const std::string& shard) {
    once([&] {
      write_file(index, fmt::format("\xEF\xBB\xBF{{\"weight_map\": {{\r\n\"a.w\": "
                                    "\"model-00001-of-00002.safetensors\", \"b.w\": \"{}\"}}}}",
                                    shard));
    });
  };
  list(second.filename());
  for (const fs::path& path : {folder, index}) {
    const auto model = model_named({"a.w", "b.w"});
    load_weights(path, *model, world());
    EXPECT_EQ(numbers_in(*model), (Numbers{{"a.w", 1}, {"b.w", 2}}));
  }
  list(second);
  EXPECT_THAT(refusal(folder), HasSubstr("expected a file beside it for 'b.w'"));
  list("model-00001-of-00002.safetensors");
  EXPECT_THAT(refusal(folder), HasSubstr("it lacks 'b.w', which the index lists"));
  list("absent.safetensors");
  EXPECT_THAT(refusal(folder), HasSubstr("absent.safetensors': No such file"));
}

TEST_F(Weights, PrefixesWrappersAndOldSpellings) {
  expect_loaded({{"distilbert.a.w", 1}, {"distilbert.b.w", 2}, {"vocab.w", 3}},
                {{"a.w", 1}, {"b.w", 2}}, "no use for 'vocab.w'");
  expect_loaded({{"a.w", 1}}, {{"backbone.a.w", 1}},
                "the file's 'a.w' does from the model's 'backbone.a.w'");
  expect_loaded({{"module._orig_mod.a.w", 1}, {"module.b._checkpoint_wrapped_module.w", 2}},
                {{"a.w", 1}, {"b.w", 2}}, "Names differ");
  expect_loaded({{"bert.LayerNorm.gamma", 1}, {"bert.LayerNorm.beta", 2}},
                {{"LayerNorm.weight", 1}, {"LayerNorm.bias", 2}}, "Names differ");
  expect_loaded({{"a.w", 1}}, {{"body.a.w", 1}, {"head.w", 0}}, "Names differ",
                {.ignore = {"head."}});
  expect_loaded({{"teacher.w", 1}, {"student.w", 2}}, {{"w", 2}}, "",
                {.ignore = {"teacher."}, .rename = {{"student.", ""}}});
}

TEST_F(Weights, HarmlessLeftoversAndAbsencesGetANote) {
  expect_loaded(
      {{"w", 1}, {"h.0.attn.bias", 2}, {"embeddings.position_ids", 3}, {"pooler.dense.w", 4}},
      {{"w", 1}}, "no use for 'embeddings.position_ids', 'h.0.attn.bias', 'pooler.dense.w'");
  const auto model = model_named({"w", "position_ids"});
  const fs::path file = write("model.safetensors", {{"w", 1}});
  expect_notice([&] { load_weights(file, *model, world()); }, "keeps its own 'position_ids'");
}

TEST_F(Weights, AllOtherDifferencesComeAtOnceWithTheirRemedy) {
  Numbers file{{"layer.0.w", 1}, {"old.w", 2}};
  for (int i = 1; i < 300; ++i) file[fmt::format("layer.{}.w", i)] = 3;
  EXPECT_THAT(refusal_of(file, {"layer.0.w", "head.w", "head.b"}),
              AllOf(HasSubstr("the model has 'head.w', 'head.b', which the file lacks"),
                    HasSubstr("'layer.299.w'"), HasSubstr("'old.w', which the model lacks"),
                    HasSubstr(R"(.ignore = {"head.", "layer.1.", )")));
  EXPECT_THAT(refusal_of({{"bert.a.w", 1}, {"bert.b.w", 2}, {"head.w", 3}},
                         {"encoder.a.w", "encoder.b.w", "head.w"}),
              HasSubstr(R"(`{.rename = {{"bert.", "encoder."}}}`)"));
  EXPECT_THAT(refusal_of({{"teacher.w", 1}, {"student.w", 2}}, {"w"}), HasSubstr(".rename"));
  EXPECT_THAT(refusal_of({{"net.a.w", 1}, {"net.b.w", 2}}, {"a.w"}),
              HasSubstr("'net.b.w', which the model lacks"));
}

const Numbers peft_file{{"base_model.model.q.lora_A.weight", 1},
                        {"base_model.model.q.lora_B.weight", 2},
                        {"base_model.model.head.weight", 3}};

TEST_F(Weights, AnAdapterAndItsBaseLoadOneAfterTheOther) {
  const auto model = model_named(
      {"base_model.model.q.base_layer.weight", "base_model.model.q.lora_A.default.weight",
       "base_model.model.q.lora_B.default.weight", "base_model.model.q.lora_A.other.weight",
       "base_model.model.head.original_module.weight",
       "base_model.model.head.modules_to_save.default.weight"});
  write("base/model.safetensors", {{"q.weight", 4}, {"head.weight", 5}});
  write("adapter/adapter_model.safetensors", peft_file);
  expect_notice([&] { load_weights(folder / "base", *model, world()); }, "keeps its own");
  expect_notice([&] { load_weights(folder / "adapter", *model, world()); }, "loaded 3 tensors");
  EXPECT_TRUE(
      same(at::cat(model->parameters()).flatten(), at::tensor({4, 1, 0, 2, 5, 3}, at::kDouble)));

  EXPECT_THAT(refusal(folder / "adapter", {"q.weight", "head.weight"}),
              HasSubstr("merge_and_unload"));
  EXPECT_THAT(refusal(folder / "adapter", {"q.weight", "q.lora_A.weight", "q.lora_B.weight",
                                           "v.lora_A.weight", "head.weight"}),
              HasSubstr("the model has 'v.lora_A.weight'"));
}

TEST_F(Weights, WhatIsSavedLoadsAgain) {
  const std::vector<std::string> names{"net.q.weight", "net.q.lora_A.weight", "net.q.lora_B.weight",
                                       "net.head.weight"};
  const auto model = model_named(names);
  double next = 0;
  for (const at::Tensor& tensor : model->parameters()) tensor.detach().fill_(++next);
  once([&] { write_file(folder / "config.json", "{}"); });
  save_weights(folder / "whole", *model, world(), {.config = folder / "config.json"});
  save_weights(folder / "whole", *model, world());
  EXPECT_THAT(listing("whole"), ElementsAre("config.json", "model.safetensors"));
  const auto loaded = model_named(names);
  load_weights(folder / "whole", *loaded, world());
  EXPECT_EQ(numbers_in(*loaded), numbers_in(*model));

  save_weights(folder / "lora", *model, world(),
               {.prefix = "net.", .adapter_only = true, .lora_alpha = 16});
  const detail::TensorFile file(folder / "lora/adapter_model.safetensors");
  EXPECT_EQ(file.entries().size(), peft_file.size());
  for (const auto& [name, value] : peft_file) EXPECT_NE(file.find(name), nullptr) << name;
  const auto config = nlohmann::json::parse(read_file(folder / "lora/adapter_config.json"));
  EXPECT_EQ(config["target_modules"].dump() + config["modules_to_save"].dump(), R"(["q"]["head"])");

  const auto error_for = [&](const SaveWeightsOptions& options) {
    return error_of([&] { save_weights(folder / "bad", *model, world(), options); });
  };
  EXPECT_THAT(error_for({.adapter_only = true}), HasSubstr("`lora_alpha`"));
  EXPECT_THAT(error_for({.prefix = "other."}), HasSubstr("start with 'other.'"));
  EXPECT_THAT(error_for({.config = folder / "absent"}), HasSubstr("No such file"));
  EXPECT_FALSE(fs::exists(folder / "bad"));
}

TEST_F(Weights, FilesOfOtherKindsAreNamed) {
  const auto refusal_for = [&](const std::string& name, const std::string& bytes) {
    once([&] { write_file(folder / name, bytes); });
    return refusal(folder / name);
  };
  EXPECT_THAT(refusal_for("pytorch_model.bin", "PK\3\4 and so on"),
              HasSubstr("pickle from torch.save"));
  EXPECT_THAT(refusal(folder), HasSubstr("only the pickle pytorch_model.bin"));
  EXPECT_THAT(refusal_for("lfs", "version https://git-lfs"), HasSubstr("git lfs pull"));
  const std::uint64_t length = 5'000'000;
  EXPECT_THAT(refusal_for("deep", std::string(reinterpret_cast<const char*>(&length), 8) +
                                      std::string(length, '[')),
              HasSubstr("nested at most 32 deep"));
}

TEST_F(Weights, AStaleCopyOnOneRankIsRefused) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const fs::path stale = write("stale/model.safetensors", {{"w", 5}});
  const fs::path fresh = write("fresh/model.safetensors", {{"w", 6}});
  const fs::path own = is_last() ? stale : fresh;
  const fs::path before = fs::current_path();
  fs::current_path(own.parent_path());
  EXPECT_THAT(refusal("model.safetensors"),
              AllOf(HasSubstr(last_rank()), HasSubstr("tensor 'w'"), HasSubstr("stale copy")));
  fs::current_path(before);
  expect_notice([&] { load_weights(own, *model_named({"w"}), world()); }, "read different files");
}

TEST_F(Weights, AWholeModelWithItsOwnLoraLayersIsNoAdapter) {
  EXPECT_THAT(refusal_of({{"q.base.weight", 1}, {"q.lora_A.weight", 2}},
                         {"q.base.weight", "q.lora_A.weight", "head.w"}),
              HasSubstr("the model has 'head.w', which the file lacks"));
}

}  // namespace
}  // namespace lockstep::testing
