#include "examples/evaluation/coco_files.h"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include <fmt/format.h>

#include "examples/evaluation/coco_entries.h"
#include "examples/evaluation/input_file.h"

namespace examples {
namespace {

using ImageId = std::variant<std::int64_t, std::string>;

std::string describe(const JsonScalar* value) {
  if (value == nullptr) return "none";
  if (const auto* text = std::get_if<std::string>(value)) return fmt::format("\"{:.60}\"", *text);
  if (const auto* number = std::get_if<double>(value)) return fmt::to_string(*number);
  if (const auto* number = std::get_if<std::int64_t>(value)) return fmt::to_string(*number);
  return "something else";
}

std::string describe(const ImageId& id) {
  return std::visit([](const auto& value) { return fmt::to_string(value); }, id);
}

/// Numbers also come quoted, and integers as 42.0.
template <class Number>
std::optional<Number> number_of(const JsonScalar* value) {
  constexpr double kLargestExact = 0x1p53;
  if (const auto* number = std::get_if<std::int64_t>(value)) return static_cast<Number>(*number);
  if (const auto* number = std::get_if<double>(value)) {
    const bool is_integer = std::trunc(*number) == *number && std::abs(*number) < kLargestExact;
    if (std::is_floating_point_v<Number> || is_integer) return static_cast<Number>(*number);
  }
  if (const auto* text = std::get_if<std::string>(value)) {
    Number number{};
    const char* last = text->data() + text->size();
    const auto [end, error] = std::from_chars(text->data(), last, number);
    if (error == std::errc() && end == last && std::isfinite(number)) return number;
  }
  return std::nullopt;
}

/// The members of an entry, as what they have to be.
struct Fields {
  const std::string& path;
  const CocoEntry& entry;

  [[noreturn]] void fail(std::string_view expected, std::string_view got) const {
    throw InputError(
        fmt::format("{}: {}: expected {}, got {}.", path, entry.place(), expected, got));
  }

  template <class Number>
  [[nodiscard]] Number number(std::string_view name, std::optional<Number> otherwise = {}) const {
    const JsonScalar* value = entry.find(name);
    if (const auto found = value != nullptr ? number_of<Number>(value) : otherwise) return *found;
    fail(fmt::format("{} as \"{}\"", std::is_integral_v<Number> ? "an integer" : "a number", name),
         describe(value));
  }

  [[nodiscard]] ImageId image_id(std::string_view name) const {
    const JsonScalar* value = entry.find(name);
    if (const auto found = number_of<std::int64_t>(value)) return *found;
    if (const auto* text = std::get_if<std::string>(value)) return *text;
    fail(fmt::format("an integer or a string as \"{}\"", name), describe(value));
  }

  [[nodiscard]] std::array<double, 4> box() const {
    constexpr std::string_view kExpected = "\"bbox\" as [x, y, width, height]";
    if (entry.bbox.size() != 4) fail(kExpected, fmt::format("{} values", entry.bbox.size()));
    std::array<double, 4> box{};
    for (std::size_t i = 0; i < box.size(); ++i) {
      const std::optional<double> value = number_of<double>(&entry.bbox[i]);
      if (!value || std::abs(*value) > 1e100) fail(kExpected, describe(&entry.bbox[i]) + " in it");
      box[i] = *value;
    }
    if (box[2] < 0 || box[3] < 0) fail(kExpected, fmt::format("the size {} x {}", box[2], box[3]));
    return box;
  }
};

struct Annotation {
  ImageId image;
  std::int64_t category;
  std::array<double, 4> box;
  double area;
  bool is_crowd;
};

Annotation read_annotation(const Fields& fields) {
  const std::array<double, 4> box = fields.box();
  const auto area = fields.number<double>("area", box[2] * box[3]);
  if (area < 0) fields.fail("an \"area\" of 0 or more", fmt::to_string(area));
  const auto crowd = fields.number<std::int64_t>("iscrowd", 0);
  if (crowd != 0 && crowd != 1) fields.fail("0 or 1 as \"iscrowd\"", fmt::to_string(crowd));
  return {fields.image_id("image_id"), fields.number<std::int64_t>("category_id"), box, area,
          crowd == 1};
}

class CocoReader {
 public:
  CocoReader(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  void read_truth(const std::string& path) {
    std::vector<Annotation> annotations;
    const auto lists = for_each_entry(path, [&](const CocoEntry& entry) {
      const Fields fields{path, entry};
      if (entry.list == "annotations") annotations.push_back(read_annotation(fields));
      if (entry.list == "images") numbers_[fields.image_id("id")] = 0;
      if (entry.list == "categories") {
        const auto* name = std::get_if<std::string>(entry.find("name"));
        share_.categories[fields.number<std::int64_t>("id")] = name != nullptr ? *name : "";
      }
    });
    if (!lists.contains("images") || !lists.contains("annotations")) {
      throw InputError(fmt::format(
          "{}: expected an object with the lists \"images\" and \"annotations\". The ground truth "
          "comes first, and the results second.",
          path));
    }
    std::int64_t next = 0;
    for (auto& [id, number] : numbers_) {
      number = next++;
      if (number % ranks_ == rank_) share_.images.emplace_back().number = number;
    }

    const bool lists_categories = !share_.categories.empty();
    for (std::size_t i = 0; i < annotations.size(); ++i) {
      const Annotation& object = annotations[i];
      const CocoEntry entry{"annotations", i, {}, {}};
      const Fields fields{path, entry};
      if (share_.categories.try_emplace(object.category).second && lists_categories) {
        fields.fail("a \"category_id\" that is in \"categories\"", fmt::to_string(object.category));
      }
      if (CocoImage* image = own_image(fields, object.image)) {
        image->true_boxes.insert(image->true_boxes.end(), object.box.begin(), object.box.end());
        image->true_labels.push_back(object.category);
        image->crowd.push_back(object.is_crowd ? 1 : 0);
        image->areas.push_back(object.area);
      }
    }
  }

  void read_results(const std::string& path) {
    std::size_t strays = 0;
    std::string first_stray;
    const auto lists = for_each_entry(path, [&](const CocoEntry& entry) {
      if (!entry.list.empty() && entry.list != "annotations") return;
      const Fields fields{path, entry};
      CocoImage* image = own_image(fields, fields.image_id("image_id"));
      const auto category = fields.number<std::int64_t>("category_id");
      const std::array<double, 4> box = fields.box();
      const auto score = fields.number<double>("score");
      if (!share_.categories.contains(category)) {
        if (strays++ == 0) first_stray = fmt::format("{} with {}", entry.place(), category);
      } else if (image != nullptr) {
        image->boxes.insert(image->boxes.end(), box.begin(), box.end());
        image->labels.push_back(category);
        image->scores.push_back(score);
      }
    });
    if (!lists.contains("") && !lists.contains("annotations")) {
      throw InputError(fmt::format(
          "{}: expected a list of detections, or an object with them as \"annotations\".", path));
    }
    if (strays > 0) {
      share_.warnings.push_back(fmt::format(
          "{}: left out {} detections whose \"category_id\" the ground truth lacks, first {}. If "
          "these are class indices, map them to category ids.",
          path, strays, first_stray));
    }
  }

  CocoShare finish() && { return std::move(share_); }

 private:
  /// Null for an image of another rank.
  CocoImage* own_image(const Fields& fields, const ImageId& id) {
    const auto found = numbers_.find(id);
    if (found == numbers_.end()) {
      fields.fail("an \"image_id\" that is in the ground truth's \"images\"", describe(id));
    }
    return found->second % ranks_ == rank_ ? &share_.images[found->second / ranks_] : nullptr;
  }

  int rank_;
  int ranks_;
  std::map<ImageId, std::int64_t> numbers_;
  CocoShare share_;
};

}  // namespace

CocoShare read_coco(const std::string& truth_path, const std::string& results_path, int rank,
                    int ranks) {
  CocoReader reader(rank, ranks);
  reader.read_truth(truth_path);
  reader.read_results(results_path);
  return std::move(reader).finish();
}

}  // namespace examples
