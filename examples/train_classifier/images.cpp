#include "examples/train_classifier/images.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <vector>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <fmt/format.h>
#include <zlib.h>

namespace examples {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void reject(const fs::path& file, std::string_view reason) {
  throw std::runtime_error(fmt::format("{}: {}", file.string(), reason));
}

/// Unpackers differ in what they make of the name.
fs::path locate(const fs::path& folder, const std::string& stem, int dimensions) {
  for (const char separator : {'-', '.'}) {
    for (const char* ending : {"", ".gz"}) {
      fs::path file =
          folder / fmt::format("{}{}idx{}-ubyte{}", stem, separator, dimensions, ending);
      if (fs::is_regular_file(file)) return file;
    }
  }
  reject(
      folder / fmt::format("{}-idx{}-ubyte", stem, dimensions),
      "no such file, with or without .gz. Give --data the folder that holds the four IDX files.");
}

/// zlib passes a file through if it is not gzipped.
std::vector<std::uint8_t> read_bytes(const fs::path& file) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzopen(file.c_str(), "rb"), gzclose);
  if (!stream) reject(file, "cannot be opened. Check its permissions.");
  std::vector<std::uint8_t> bytes;
  std::array<std::uint8_t, 1 << 16> block{};
  for (int count = 0; (count = gzread(stream.get(), block.data(), block.size())) > 0;) {
    bytes.insert(bytes.end(), block.begin(), block.begin() + count);
  }
  int status = Z_OK;
  gzerror(stream.get(), &status);
  if (status != Z_OK)
    reject(file, "is truncated or damaged, and does not unpack. Download it again.");
  return bytes;
}

at::Tensor read_idx(const fs::path& file, int dimensions) {
  constexpr int kUnsignedBytes = 0x800;
  std::vector<std::uint8_t> bytes = read_bytes(file);
  const std::size_t header = 4 * (dimensions + 1);
  const auto word = [&](int index) {
    std::int64_t value = 0;
    for (int i = 0; i < 4; ++i) value = value << 8 | bytes[4 * index + i];
    return value;
  };
  if (bytes.size() < header || word(0) != kUnsignedBytes + dimensions) {
    reject(file, fmt::format("expected an IDX file of {}, got something else. Check which file has "
                             "this name.",
                             dimensions == 1 ? "labels" : "images"));
  }
  std::vector<std::int64_t> shape;
  double announced = 1;
  for (int d = 1; d <= dimensions; ++d)
    announced *= static_cast<double>(shape.emplace_back(word(d)));
  if (announced == 0) reject(file, "is empty. Download it again.");
  if (announced != static_cast<double>(bytes.size() - header)) {
    reject(file,
           fmt::format("expected {:.0f} bytes after the header, got {}. The file is truncated "
                       "or damaged: download it again.",
                       announced, bytes.size() - header));
  }
  return at::from_blob(bytes.data() + header, shape, at::kByte).clone();
}

LabelledImages read_split(const fs::path& folder, const std::string& split) {
  const fs::path image_file = locate(folder, split + "-images", 3);
  const fs::path label_file = locate(folder, split + "-labels", 1);
  LabelledImages set{read_idx(image_file, 3), read_idx(label_file, 1).to(at::kLong)};
  if (set.images.size(0) != set.size()) {
    reject(label_file,
           fmt::format("has {} labels, but {} has {} images. Take both from one data set.",
                       set.size(), image_file.filename().string(), set.images.size(0)));
  }
  return set;
}

}  // namespace

ImageSet read_images(const fs::path& folder) {
  const LabelledImages train = read_split(folder, "train");
  const LabelledImages test = read_split(folder, "t10k");
  if (test.images.sizes().slice(1) != train.images.sizes().slice(1)) {
    reject(locate(folder, "t10k-images", 3),
           fmt::format("has images of {}x{}, but the training images are {}x{}. Take both from one "
                       "data set.",
                       test.images.size(1), test.images.size(2), train.images.size(1),
                       train.images.size(2)));
  }
  const auto largest = [](const LabelledImages& set) {
    return set.labels.max().item<std::int64_t>();
  };
  return {train, test, std::max(largest(train), largest(test)) + 1};
}

ImageSet generate_images() {
  constexpr std::int64_t kClasses = 10;
  constexpr std::int64_t kSide = 12;
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const at::Tensor patterns = at::rand({kClasses, kSide, kSide}, generator);
  const auto make = [&](std::int64_t count) {
    const at::Tensor labels = at::randint(kClasses, {count}, generator, at::kLong);
    const at::Tensor noise = at::rand({count, kSide, kSide}, generator);
    return LabelledImages{patterns.index_select(0, labels).lerp(noise, 0.6).mul(255).to(at::kByte),
                          labels};
  };
  // Odd counts, so that batches do not divide evenly.
  return {make(2003), make(1001), kClasses};
}

}  // namespace examples
