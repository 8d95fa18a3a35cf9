#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// Finds the members of a COCO file's entries, so that a large file never becomes a tree. What
// scoring does not use is skipped unread, so it may be NaN, or nest to any depth.

namespace lockstep::score {

/// A value as it is written. A missing one and null have no text.
struct Token {
  /// Of a string, its content. Of a list or an object, its opening bracket.
  std::string_view text{};
  bool is_string = false;
  /// Its value, if it is a plain number in a list.
  std::optional<double> real{};

  [[nodiscard]] bool exists() const { return is_string || !text.empty(); }
};

/// One object of a list. Its strings last as long as the visit.
struct CocoEntry {
  Token id, name, file_name, width, height, image_id, category_id, score, area, iscrowd,
      num_keypoints;
  /// JSON, for a `MemberParser`. Empty if there is none, or an empty list.
  std::string_view segmentation;
  std::string_view keypoints;
};

/// Where an entry is.
struct Place {
  /// "images", "annotations" or "categories"; empty where the file is just a list.
  std::string_view list;
  std::size_t index = 0;
};

class CocoFile {
 public:
  CocoFile() = default;
  /// Throws `InputError`, as all else here does.
  explicit CocoFile(std::string path);

  [[nodiscard]] const std::string& path() const { return path_; }

  /// Whether it is a plain list, which has no tables.
  [[nodiscard]] bool is_list() const {
    return (*text_)[std::min(text_->find_first_not_of(" \t\r\n"), text_->size())] == '[';
  }

  using Visit = std::function<void(Place, const CocoEntry&, const std::vector<Token>& bbox)>;
  /// Returns the names of the lists that the file has.
  [[nodiscard]] std::set<std::string_view> for_each_entry(const Visit& visit) const;

  [[noreturn]] void fail(Place place, std::string_view problem) const;
  /// For text that is not JSON, at `where` in the file.
  [[noreturn]] void fail_to_parse(
      const char* where, std::string_view problem,
      std::string_view remedy =
          "Save the file whole, as plain JSON in UTF-8: one value, without comments.") const;

 private:
  std::string path_;
  /// Entries refer to it, also once the file has been moved.
  std::unique_ptr<const std::string> text_;
};

/// The parts of a "segmentation": polygons, or else the size and the counts of an RLE.
struct Segmentation {
  bool is_rle = false;
  std::vector<std::vector<Token>> polygons{};
  std::vector<Token> size{};
  Token packed_counts{};
  std::vector<Token> counts{};
};

/// Parses the long members of entries. Strings last until its next call.
class MemberParser {
 public:
  MemberParser();
  ~MemberParser();

  std::vector<Token> list(const CocoFile& file, std::string_view json);
  Segmentation segmentation(const CocoFile& file, std::string_view json);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::score
