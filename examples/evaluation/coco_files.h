#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace examples {

/// One image's boxes, as runs of x, y, width and height.
struct CocoImage {
  /// Its place among all images in the order of their ids, which a file may give as strings.
  std::int64_t number = 0;
  std::vector<double> true_boxes;
  std::vector<std::int64_t> true_labels;
  std::vector<double> crowd;
  std::vector<double> areas;
  std::vector<double> boxes;
  std::vector<std::int64_t> labels;
  std::vector<double> scores;
};

struct CocoShare {
  std::vector<CocoImage> images;
  std::map<std::int64_t, std::string> categories;
  /// What was read but is probably not what the user meant.
  std::vector<std::string> warnings;
};

/// Checks both files whole, and keeps every `ranks`-th image from `rank` on. Throws `InputError`.
CocoShare read_coco(const std::string& truth_path, const std::string& results_path, int rank,
                    int ranks);

}  // namespace examples
