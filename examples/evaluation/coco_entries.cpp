#include "examples/evaluation/coco_entries.h"

#include <algorithm>
#include <limits>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "examples/evaluation/input_file.h"

namespace examples {
namespace {

class EntryParser final : public nlohmann::json::json_sax_t {
 public:
  EntryParser(const std::string& path, const std::function<void(const CocoEntry&)>& visit)
      : path_(path), visit_(visit) {}

  [[nodiscard]] const std::set<std::string>& lists() const { return lists_; }

  bool null() override { return level() == kInEntry || take({}); }
  bool boolean(bool value) override { return take(std::int64_t{value ? 1 : 0}); }
  bool number_integer(std::int64_t value) override { return take(value); }
  bool number_unsigned(std::uint64_t value) override {
    if (value > std::numeric_limits<std::int64_t>::max()) return take(std::to_string(value));
    return take(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool string(std::string& value) override { return take(value); }
  bool binary(binary_t& /*value*/) override { return take({}); }

  bool key(std::string& name) override {
    if (depth_ == 1 || level() == kInEntry) key_ = name;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (level() == kInList) {
      entry_.members.clear();
      entry_.bbox.clear();
    } else {
      take({});
    }
    // The order of an object's members means nothing, so they must not pass for a box.
    if (level() == kInEntry) key_.clear();
    ++depth_;
    return true;
  }

  bool end_object() override {
    --depth_;
    if (level() == kInList) {
      visit_(entry_);
      ++entry_.index;
    }
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    const bool is_known = key_ == "images" || key_ == "annotations" || key_ == "categories";
    if (depth_ == 0 || (list_depth_ == 0 && depth_ == 1 && is_known)) {
      entry_.list = key_;
      entry_.index = 0;
      list_depth_ = depth_ + 1;
      if (!lists_.insert(key_).second) {
        throw InputError(fmt::format("{}: '{}' occurs twice. Join the two lists.", path_, key_));
      }
    } else {
      take({});
    }
    ++depth_;
    return true;
  }

  bool end_array() override {
    if (level() == kInList) list_depth_ = 0;
    --depth_;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view message = error.what();
    throw InputError(fmt::format(
        "{}: {:.300}. Save the file as plain JSON: one value, without NaN, Infinity or comments.",
        path_, message.substr(message.find("] ") + 2)));
  }

 private:
  enum Level : std::int8_t { kOutside = -1, kInList, kInEntry, kInMember };

  [[nodiscard]] int level() const { return list_depth_ == 0 ? kOutside : depth_ - list_depth_; }

  bool take(JsonScalar value) {
    if (level() == kInList) {
      throw InputError(fmt::format("{}: {}: expected an object, as in {{\"image_id\": 1, ...}}.",
                                   path_, entry_.place()));
    }
    if (level() == kInEntry) {
      entry_.members.emplace_back(key_, std::move(value));
    } else if (level() == kInMember && key_ == "bbox") {
      entry_.bbox.push_back(std::move(value));
    }
    return true;
  }

  const std::string& path_;
  const std::function<void(const CocoEntry&)>& visit_;
  std::set<std::string> lists_;
  CocoEntry entry_;
  std::string key_;
  int depth_ = 0;
  /// The depth inside the list that is being read; 0 outside one.
  int list_depth_ = 0;
};

}  // namespace

const JsonScalar* CocoEntry::find(std::string_view name) const {
  // Of two with one name, the later counts, as in Python.
  const auto member = std::find_if(members.rbegin(), members.rend(),
                                   [&](const auto& known) { return known.first == name; });
  return member != members.rend() ? &member->second : nullptr;
}

std::string CocoEntry::place() const {
  return fmt::format("{}[{}]", list, index);
}

std::set<std::string> for_each_entry(const std::string& path,
                                     const std::function<void(const CocoEntry&)>& visit) {
  EntryParser parser(path, visit);
  nlohmann::json::sax_parse(read_text(path), &parser);
  return parser.lists();
}

}  // namespace examples
