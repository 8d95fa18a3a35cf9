#include "launch/src/score/coco_files.h"

#include <algorithm>
#include <future>
#include <variant>

#include "launch/src/score/coco_names.h"
#include "launch/src/score/input_file.h"

namespace lockstep::score {
namespace {

using ImageId = std::variant<std::int64_t, std::string>;

ImageId image_id_of(const EntryValues& values, const Token& token, std::string_view name) {
  if (const auto number = number_of<std::int64_t>(token)) return *number;
  // A hash of 64 bits may be too large for an integer.
  const bool is_digits =
      token.exists() && token.text.find_first_not_of("0123456789") == token.text.npos;
  if (token.is_string || is_digits) return std::string(token.text);
  values.fail(fmt::format("an integer or a string as \"{}\"", name), token);
}

std::array<double, 4> box_of(const EntryValues& values, const std::vector<Token>& tokens) {
  constexpr std::string_view kExpected = "\"bbox\" as [x, y, width, height]";
  if (tokens.size() != 4) values.fail(kExpected, fmt::format("{} values", tokens.size()));
  std::array<double, 4> box{};
  for (std::size_t i = 0; i < box.size(); ++i) {
    const std::optional<double> number = number_of<double>(tokens[i]);
    if (!number || std::abs(*number) > 1e100) values.fail(kExpected, tokens[i]);
    box[i] = *number;
  }
  if (box[2] < 0 || box[3] < 0)
    values.fail(kExpected, fmt::format("the size {} x {}", box[2], box[3]));
  return box;
}

/// By its first entry. Without a box, the size of an annotation comes from what else it has.
void choose_members(AnnotationList& list, CocoTask task, const CocoEntry& first, bool has_box) {
  list.has_masks = task.of_masks || (!has_box && !first.segmentation.empty());
  list.has_keypoints =
      task.of_keypoints || (!has_box && !list.has_masks && !first.keypoints.empty());
  list.has_boxes = has_box || (!list.has_masks && !list.has_keypoints);
}

/// What objects and detections have in common.
Annotation annotation_of(const AnnotationList& list, CocoTask task, const EntryValues& values,
                         const CocoEntry& entry, const std::vector<Token>& bbox) {
  const auto category = values.number<std::int64_t>(entry.category_id, "category_id");
  if (!list.has_boxes && !task.of_masks && !bbox.empty()) {
    EntryValues{list.file, {list.name, 0}}.fail(
        fmt::format("\"bbox\", as {}[{}] has it", list.name, values.place.index), "none");
  }
  const auto box = list.has_boxes ? box_of(values, bbox) : std::array<double, 4>{};
  return {values.place.index,
          category,
          box,
          list.has_boxes ? box[2] * box[3] : NAN,
          0,
          entry.segmentation,
          entry.keypoints,
          false,
          false};
}

Annotation object_of(const AnnotationList& list, CocoTask task, const EntryValues& values,
                     const CocoEntry& entry, const std::vector<Token>& bbox) {
  Annotation object = annotation_of(list, task, values, entry, bbox);
  if (entry.area.exists() || (!list.has_boxes && !list.has_masks))
    object.area = values.number<double>(entry.area, "area");
  if (object.area < 0) values.fail("an \"area\" of 0 or more", entry.area);
  const auto crowd = entry.iscrowd.exists() ? number_of<std::int64_t>(entry.iscrowd) : 0;
  if (crowd != 0 && crowd != 1) values.fail("0 or 1 as \"iscrowd\"", entry.iscrowd);
  object.is_crowd = crowd == 1;
  object.has_no_keypoints = number_of<std::int64_t>(entry.num_keypoints) == 0;
  return object;
}

class CocoReader {
 public:
  CocoReader(CocoShare& share, CocoTask task, int rank, int ranks)
      : share_(share), task_(task), rank_(rank), ranks_(ranks) {}

  void read_truth() {
    AnnotationList& truth = share_.truth;
    std::vector<std::pair<ImageId, Annotation>> objects;
    const auto lists =
        truth.file.for_each_entry([&](Place place, const CocoEntry& entry, const auto& bbox) {
          const EntryValues values{truth.file, place};
          if (place.list == "annotations") {
            if (place.index == 0)
              choose_members(truth, task_, entry, !bbox.empty() && !task_.of_masks);
            const Annotation object = object_of(truth, task_, values, entry, bbox);
            objects.emplace_back(image_id_of(values, entry.image_id, "image_id"), object);
          } else if (place.list == "images") {
            const ImageId id = image_id_of(values, entry.id, "id");
            image_ids_.add_true(id, entry.file_name.text);
            images_[id] = {.height = number_of<std::int64_t>(entry.height).value_or(0),
                           .width = number_of<std::int64_t>(entry.width).value_or(0)};
          } else if (place.list == "categories") {
            const auto id = values.number<std::int64_t>(entry.id, "id");
            category_ids_.add_true(
                id, share_.categories[id] = entry.name.is_string ? entry.name.text : "");
          }
        });
    if (!lists.contains("images") || !lists.contains("annotations")) {
      throw InputError(fmt::format(
          "{}: expected an object with the lists \"images\" and \"annotations\". The ground truth "
          "comes first, and the results second.",
          truth.file.path()));
    }
    for (std::int64_t number = 0; auto& [id, image] : images_) {
      image.number = number++;
      if (image.number % ranks_ == rank_) share_.images.push_back(image);
    }

    const bool lists_categories = !share_.categories.empty();
    for (const auto& [image_id, object] : objects) {
      const EntryValues values{truth.file, {truth.name, object.index}};
      if (share_.categories.try_emplace(object.category).second && lists_categories)
        values.fail("a \"category_id\" that is in \"categories\"", fmt::to_string(object.category));
      if (CocoImage* image = own_image(values, image_id)) image->objects.push_back(object);
    }
    if (!task_.of_keypoints) return;
    const auto without_area = std::ranges::count_if(objects, [](const auto& each) {
      return each.second.area == 0 && !each.second.has_no_keypoints;
    });
    if (without_area > 0) {
      share_.warnings.push_back(
          fmt::format("{}: {} objects have an \"area\" of 0, so only exact keypoints match them.",
                      truth.file.path(), without_area));
    }
  }

  void read_results() {
    AnnotationList& results = share_.results;
    const std::string& path = results.file.path();
    if (!results.file.is_list()) read_tables_of_results();
    bool is_empty = true;
    std::size_t strays = 0;
    std::string first_stray;
    std::size_t without_masks = 0;
    const auto lists =
        results.file.for_each_entry([&](Place place, const CocoEntry& entry, const auto& bbox) {
          if (!place.list.empty() && place.list != "annotations") return;
          results.name = place.list;
          is_empty = false;
          if (place.index == 0) choose_members(results, task_, entry, !bbox.empty());
          const EntryValues values{results.file, place};
          const ImageId image_id = image_id_of(values, entry.image_id, "image_id");
          CocoImage* image = own_image(values, image_ids_.translate(values, "image_id", image_id));
          Annotation detection = annotation_of(results, task_, values, entry, bbox);
          detection.category = category_ids_.translate(values, "category_id", detection.category);
          detection.score = values.number<double>(entry.score, "score");
          if (task_.of_masks && entry.segmentation.empty()) ++without_masks;
          if (share_.categories.contains(detection.category)) {
            if (image != nullptr) image->detections.push_back(detection);
          } else if (strays++ == 0) {
            first_stray =
                fmt::format("{}[{}] with {}", place.list, place.index, detection.category);
          }
        });
    if (!lists.contains("") && !lists.contains("annotations")) {
      throw InputError(fmt::format(
          "{}: expected a list of detections, or an object with them as \"annotations\".", path));
    }
    if (is_empty) share_.warnings.push_back(path + ": there are no detections.");
    if (strays > 0) {
      share_.warnings.push_back(fmt::format(
          "{}: left out {} detections whose \"category_id\" the ground truth lacks, first {}. If "
          "these are class indices, map them to category ids.",
          path, strays, first_stray));
    }
    if (without_masks > 0) {
      share_.warnings.push_back(fmt::format(
          "{}: {} detections have no \"segmentation\", so their boxes are scored as masks.", path,
          without_masks));
    }
  }

 private:
  /// In a pass of its own, since they may follow the detections.
  void read_tables_of_results() {
    const CocoFile& file = share_.results.file;
    std::ignore =
        file.for_each_entry([&](Place place, const CocoEntry& entry, const auto& /*bbox*/) {
          const EntryValues values{file, place};
          if (place.list == "images" && entry.file_name.is_string)
            image_ids_.add_result(image_id_of(values, entry.id, "id"), entry.file_name.text);
          if (place.list == "categories" && entry.name.is_string)
            category_ids_.add_result(values.number<std::int64_t>(entry.id, "id"), entry.name.text);
        });
  }

  /// Null for an image of another rank.
  CocoImage* own_image(const EntryValues& values, const ImageId& id) {
    // An image's entries mostly come together.
    if (recent_ == images_.end() || recent_->first != id) recent_ = images_.find(id);
    if (recent_ == images_.end()) {
      values.fail("an \"image_id\" that is in the ground truth's \"images\"",
                  std::visit([](auto& own) { return detail::quotable(fmt::to_string(own)); }, id));
    }
    const std::int64_t number = recent_->second.number;
    return number % ranks_ == rank_ ? &share_.images[number / ranks_] : nullptr;
  }

  CocoShare& share_;
  CocoTask task_;
  int rank_;
  int ranks_;
  IdsByName<ImageId> image_ids_{NameKind::path};
  IdsByName<std::int64_t> category_ids_{NameKind::label};
  /// Without their annotations.
  std::map<ImageId, CocoImage> images_;
  std::map<ImageId, CocoImage>::iterator recent_ = images_.end();
};

}  // namespace

CocoShare read_coco(const std::string& truth_path, const std::string& results_path, CocoTask task,
                    int rank, int ranks) {
  auto results = std::async(std::launch::async, [&] { return CocoFile(results_path); });
  CocoShare share{.truth = {CocoFile(truth_path)}};
  CocoReader reader(share, task, rank, ranks);
  reader.read_truth();
  share.results.file = results.get();
  reader.read_results();
  return share;
}

}  // namespace lockstep::score
