// A checkpoint of each format version, which every release must open, and damaged copies of them.

#include <random>
#include <regex>

#include <fmt/format.h>

#include <lockstep/summary.h>
#include <lockstep/weights.h>

#include "sharding/src/checkpoint/disk.h"
#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

fs::path fixture_of(int version) {
  return test_data(fmt::format("fixtures/version-{}", version));
}

/// The program that wrote the fixtures, on two ranks, after three steps. It draws no random
/// numbers.
struct Original : torch::nn::Module {
  explicit Original(const Group& group)
      : wide(register_parameter("tied",
                                register_parameter("wide", at::arange(6, doubles()).view({2, 3})))),
        brief(
            register_parameter("brief", at::ones({3}, at::device(device()).dtype(at::kBFloat16)))),
        plain(register_parameter("plain", at::ones({2}, device()))),
        count(register_buffer("count", at::zeros({}, at::device(device()).dtype(at::kLong)))),
        parallel(*this, group,
                 {.loss_scaling = LossScaling{.initial_scale = 2, .growth_interval = 2}}),
        sharded(parallel, {wide, brief}, optim::AdamWOptions(0.01)),
        stock({plain}, optim::SGDOptions(0.1).momentum(0.9)),
        scheduler(sharded, 2, 0.5),
        sampler(10, group, {.global_batch_size = 5, .shuffle = true, .seed = UINT64_MAX}),
        options{.optimizers = {&sharded, &stock},
                .schedulers = {&scheduler},
                .loss_scales = {&parallel},
                .sampler = &sampler} {}

  void take_steps(int steps) {
    for (int step = 0; step < steps; ++step) {
      zero_grad();
      rank() == 0 ? parallel.backward(wide.sin().sum() + brief.sum() + plain.square().sum(), 1)
                  : parallel.idle();
      sharded.step();
      stock.step();
      scheduler.step();
      count.add_(1);
    }
  }

  at::Tensor wide, brief, plain, count;
  DataParallel parallel;
  ShardedOptimizer sharded;
  optim::SGD stock;
  optim::StepLR scheduler;
  Sampler sampler;
  CheckpointOptions options;
};

class Format : public InFolder, public ::testing::WithParamInterface<int> {};

INSTANTIATE_TEST_SUITE_P(Version, Format, ::testing::Values(1, 2),
                         ::testing::PrintToStringParamName());

TEST_P(Format, StillOpens) {
  Original resumed(world());
  Summary losses;
  if (GetParam() >= 2) resumed.options.objects.emplace("losses", &losses);
  const Progress progress =
      Checkpoints(fixture_of(GetParam()), resumed, world(), resumed.options).resume().value();
  if (GetParam() >= 2) {
    EXPECT_EQ(losses.compute(world()).mean, 1.5);
  }
  EXPECT_EQ(std::tuple(progress.step, progress.epoch, progress.batch), std::tuple(3, 1, 1));
  EXPECT_EQ(std::get<std::int64_t>(progress.values.at("seen")), 15);
  EXPECT_EQ(std::get<double>(progress.values.at("best")), 0.25);
  EXPECT_EQ(std::get<std::string>(progress.values.at("note")),
            fmt::format("version {}", GetParam()));
  EXPECT_TRUE(same(std::get<at::Tensor>(progress.values.at("counts")), at::arange(3)));
  if (rank() < 2) {
    EXPECT_EQ(at::detail::getDefaultCPUGenerator().current_seed(), 7 + rank());
  }

  Original replayed(world());
  replayed.take_steps(7);
  resumed.take_steps(4);
  EXPECT_TRUE(same_state(resumed, replayed, 1e-6));
  EXPECT_EQ(resumed.parallel.loss_scale(), replayed.parallel.loss_scale());
}

TEST_P(Format, IsRemovedInTimeByTheRunThatResumesIt) {
  once([&] { fs::copy(fixture_of(GetParam()), folder, fs::copy_options::recursive); });
  Original resumed(world());
  Checkpoints checkpoints(folder, resumed, world());
  checkpoints.resume();
  checkpoints.save({.step = 4});
  EXPECT_THAT(listing(), ElementsAre("step-00000003", "step-00000004"));
  checkpoints.save({.step = 5});
  EXPECT_THAT(listing(), ElementsAre("step-00000004", "step-00000005"));
}

/// Seeded changes to a file, which favour the places that a reader has to distrust.
class Mutator {
 public:
  std::size_t below(std::size_t limit) { return random_() % limit; }

  std::string mutate(std::string bytes, bool has_header) {
    if (below(4) == 0) return mutate_bytes(std::move(bytes));
    if (!has_header) return mutate_json(bytes);
    std::uint64_t length = 0;
    bytes.copy(reinterpret_cast<char*>(&length), sizeof(length));
    const std::string header = mutate_json(bytes.substr(sizeof(length), length));
    const std::string data = bytes.substr(sizeof(length) + length);
    length = below(20) == 0 ? random_() >> below(64) : header.size();
    return std::string(reinterpret_cast<char*>(&length), sizeof(length)) + header + data;
  }

 private:
  std::string mutate_bytes(std::string bytes) {
    if (below(3) == 0) return bytes.substr(0, below(bytes.size()));
    if (below(8) == 0) return bytes + "tail";
    // The middle of a rank's file is the state of its generator.
    const std::size_t place = below(std::min<std::size_t>(bytes.size(), 1500));
    bytes[place] = static_cast<char>(bytes[place] ^ (1 << below(8)));
    return bytes;
  }

  /// Replaces a number, a string or a flat array.
  std::string mutate_json(std::string text) {
    static const std::regex token(R"("[^"]*"|\[[0-9,]*\]|[0-9][0-9.e-]*)");
    static const std::vector<std::string> hostile{
        "0",
        "1",
        "2",
        "-1",
        "1.5",
        "1e300",
        "1e999",
        "4294967296",
        "9223372036854775807",
        "18446744073709551615",
        "null",
        "true",
        "{}",
        "[]",
        "[0]",
        "[8,0]",
        "[0,9223372036854775807]",
        "[4294967296,4294967296]",
        "[0,4611686018427387904,4611686018427387904]",
        R"("")",
        R"("BOOL")",
        R"("C64")",
        R"("I64")",
        R"("F32")",
        R"("../outside.safetensors")",
        R"("\u0000")",
        std::string(20000, '[') + std::string(20000, ']')};
    auto& spans = spans_[text];
    if (spans.empty()) {
      for (std::sregex_iterator match(text.begin(), text.end(), token), end; match != end;
           ++match) {
        spans.emplace_back(match->position(), match->length());
      }
    }
    const auto [start, length] = spans[below(spans.size())];
    const auto [other, other_length] = spans[below(spans.size())];
    return text.replace(
        start, length,
        below(4) == 0 ? text.substr(other, other_length) : hostile[below(hostile.size())]);
  }

  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure has to be repeatable.
  std::mt19937_64 random_{1};
  std::map<std::string, std::vector<std::pair<std::size_t, std::size_t>>> spans_;
};

detail::Fingerprint fingerprint_of(std::string_view bytes) {
  detail::Fingerprint fingerprint;
  fingerprint.add(bytes);
  return fingerprint;
}

/// Makes the checksums fit a changed file, so that the reader has to look at what is in it.
std::string forge(std::string manifest, const std::string& name, std::string_view content) {
  if (name != "manifest.json") {
    const auto [bytes, crc32] = fingerprint_of(content);
    const std::size_t start = manifest.find('{', manifest.find(name));
    manifest.replace(start, manifest.find('}', start) - start,
                     fmt::format(R"({{"bytes": {}, "crc32": {})", bytes, crc32));
  }
  constexpr std::size_t kSealBytes = 12;
  manifest.resize(std::max(manifest.size(), kSealBytes) - kSealBytes);
  return manifest + fmt::format("{:08x}\"\n}}\n", fingerprint_of(manifest).crc32);
}

TEST_P(Format, TheReaderLoadsAChangedCheckpointOrRefusesItAndChangesNothing) {
  LOCKSTEP_NEEDS_RANKS(== 1);
  const fs::path source = fixture_of(GetParam()) / "step-00000003";
  const fs::path copy = folder / "step-00000003";
  const std::vector<std::string> names{"manifest.json", "model.safetensors",
                                       "rank-00000.safetensors", "rank-00001.safetensors"};
  Original program(world());
  Checkpoints checkpoints(folder, program, world(), program.options);
  Mutator mutator;
  std::map<bool, int> loads;
  ::testing::internal::CaptureStderr();
  for (int round = 0; round < 1500; ++round) {
    std::map<std::string, std::string> files;
    for (const std::string& name : names) files[name] = read_file(source / name);
    const std::string& victim = names[mutator.below(names.size())];
    const std::string sound =
        std::exchange(files[victim], mutator.mutate(files[victim], victim != names[0]));
    const bool is_forged = round % 4 != 0;
    if (is_forged) files[names[0]] = forge(files[names[0]], victim, files[victim]);
    fs::remove_all(copy);
    for (const auto& [name, bytes] : files) write_file(copy / name, bytes);

    // Anything but a `lockstep::Error` ends the test.
    program.wide.detach().fill_(-1);
    const std::string message = error_of([&] { checkpoints.resume(); });
    const bool has_loaded = message == "nothing was thrown";
    ++loads[has_loaded];
    EXPECT_EQ(program.wide.eq(-1).all().item<bool>(), !has_loaded) << round;
    if (!has_loaded) {
      EXPECT_THAT(message, HasSubstr(copy.string())) << round;
    }
    if (!is_forged && files[victim] != sound) {
      EXPECT_THAT(message, HasSubstr(victim)) << round;
    }
    if (victim == names[1]) {
      EXPECT_THAT(error_of([&] { load_weights(copy / victim, program, world()); }),
                  ::testing::AnyOf("nothing was thrown", HasSubstr(victim)))
          << round;
    }
  }
  ::testing::internal::GetCapturedStderr();
  EXPECT_GT(loads[true], 30);
  EXPECT_GT(loads[false], 1000);
}

}  // namespace
}  // namespace lockstep::testing
