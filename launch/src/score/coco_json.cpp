#include "launch/src/score/coco_json.h"

#include <simdjson.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "launch/src/score/input_file.h"

namespace lockstep::score {
namespace {

namespace json = simdjson::ondemand;

static_assert(simdjson::SIMDJSON_PADDING <= kTextPadding);

constexpr std::array<std::string_view, 3> kLists{"images", "annotations", "categories"};

/// The most frequent first.
constexpr std::array<std::pair<std::string_view, Token CocoEntry::*>, 11> kTokens{
    {{"image_id", &CocoEntry::image_id},
     {"category_id", &CocoEntry::category_id},
     {"score", &CocoEntry::score},
     {"id", &CocoEntry::id},
     {"area", &CocoEntry::area},
     {"iscrowd", &CocoEntry::iscrowd},
     {"num_keypoints", &CocoEntry::num_keypoints},
     {"width", &CocoEntry::width},
     {"height", &CocoEntry::height},
     {"name", &CocoEntry::name},
     {"file_name", &CocoEntry::file_name}}};

/// Unlike `type()`, it takes NaN for a value like any other.
bool starts_with(json::value& value, char first) {
  return value.raw_json_token().starts_with(first);
}

std::string_view trimmed(std::string_view token) {
  while (!token.empty() && static_cast<unsigned char>(token.back()) <= ' ') token.remove_suffix(1);
  return token;
}

Token token_of(json::value& value) {
  const std::string_view text = trimmed(value.raw_json_token());
  if (text.starts_with('"')) return {value.get_string().value(), true};
  return {text == "null" ? "" : text};
}

Token item_of(json::value& value) {
  double real = 0;
  const std::string_view text = value.raw_json_token();
  if (value.get_double().get(real) != simdjson::SUCCESS) return token_of(value);
  return {trimmed(text), false, real};
}

/// What is not a list has no items.
void read_items(json::value& value, std::vector<Token>& items) {
  items.clear();
  if (!starts_with(value, '[')) return;
  for (json::value item : value.get_array()) items.push_back(item_of(item));
}

std::string_view json_of(json::value& value) {
  if (starts_with(value, '[')) {
    const std::string_view list = json::array(value.get_array()).raw_json();
    return list[list.find_first_not_of(" \t\r\n", 1)] == ']' ? "" : list;
  }
  if (starts_with(value, '{')) return json::object(value.get_object()).raw_json();
  return starts_with(value, 'n') ? "" : value.raw_json_token();
}

void visit_list(const CocoFile& file, std::string_view list, json::array entries,
                const CocoFile::Visit& visit) {
  std::vector<Token> bbox;
  Place place{list};
  for (json::value item : entries) {
    if (!starts_with(item, '{'))
      file.fail(place, R"(expected an object, as in {"image_id": 1, ...}.)");
    CocoEntry entry;
    bbox.clear();
    // Of two members with one name, the later counts, as in Python.
    for (json::field member : item.get_object()) {
      const std::string_view key = member.unescaped_key();
      json::value& value = member.value();
      const auto known = std::ranges::find(kTokens, key, [](auto each) { return each.first; });
      if (known != kTokens.end()) {
        entry.*known->second = token_of(value);
      } else if (key == "bbox") {
        read_items(value, bbox);
      } else if (key == "segmentation") {
        entry.segmentation = json_of(value);
      } else if (key == "keypoints") {
        entry.keypoints = json_of(value);
      }
    }
    visit(place, entry, bbox);
    ++place.index;
  }
}

/// Calls `read(document)` for `text`, which is a part of the file or all of it.
template <class Read>
void parse(const CocoFile& file, json::parser& parser, std::string_view text, Read read) {
  json::document document;
  if (const auto error =
          parser.iterate(text.data(), text.size(), text.size() + kTextPadding).get(document)) {
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    file.fail_to_parse(nullptr, simdjson::error_message(error));
  }
  const char* where = nullptr;
  try {
    read(document);
  } catch (const simdjson::simdjson_error& error) {
    // An end that is missing is found before anything is read.
    const bool is_cut_short = error.error() == simdjson::INCOMPLETE_ARRAY_OR_OBJECT;
    if (is_cut_short || document.current_location().get(where)) where = text.data() + text.size();
    file.fail_to_parse(where, error.what());
  }
}

}  // namespace

CocoFile::CocoFile(std::string path)
    : path_(std::move(path)), text_(std::make_unique<std::string>(read_text(path_))) {}

std::set<std::string_view> CocoFile::for_each_entry(const Visit& visit) const {
  std::set<std::string_view> lists;
  json::parser parser;
  parse(*this, parser, *text_, [&](json::document& document) {
    if (json::json_type(document.type()) == json::json_type::array) {
      visit_list(*this, *lists.insert("").first, document.get_array(), visit);
    } else {
      for (json::field member : document.get_object()) {
        const auto list = std::ranges::find(kLists, member.unescaped_key().value());
        if (list == kLists.end() || !starts_with(member.value(), '[')) continue;
        if (!lists.insert(*list).second)
          throw InputError(fmt::format("{}: '{}' occurs twice. Join the two lists.", path_, *list));
        visit_list(*this, *list, member.value().get_array(), visit);
      }
    }
    if (const char* rest = nullptr; !document.current_location().get(rest))
      fail_to_parse(rest, "a second value follows the first");
  });
  return lists;
}

void CocoFile::fail(Place place, std::string_view problem) const {
  throw InputError(fmt::format("{}: {}[{}]: {}", path_, place.list, place.index, problem));
}

void CocoFile::fail_to_parse(const char* where, std::string_view problem,
                             std::string_view remedy) const {
  std::string position;
  if (where != nullptr) {
    const std::string_view before(text_->data(), where);
    position = fmt::format(" at line {}, column {}", std::ranges::count(before, '\n') + 1,
                           before.size() - before.rfind('\n'));
  }
  // Only the first sentence of simdjson's messages is for users.
  throw InputError(fmt::format("{}: parse error{}: {}. {}", path_, position,
                               problem.substr(0, problem.find('.')), remedy));
}

struct MemberParser::State {
  json::parser parser;
};

MemberParser::MemberParser() : state_(std::make_unique<State>()) {}
MemberParser::~MemberParser() = default;

std::vector<Token> MemberParser::list(const CocoFile& file, std::string_view json) {
  std::vector<Token> items;
  items.reserve(json.size() / 4);
  if (!json.starts_with('[')) return items;
  parse(file, state_->parser, json, [&](json::document& document) {
    json::value value = document.get_value();
    read_items(value, items);
  });
  return items;
}

Segmentation MemberParser::segmentation(const CocoFile& file, std::string_view json) {
  Segmentation parts{.is_rle = !json.starts_with('[')};
  if (parts.is_rle && !json.starts_with('{')) return parts;
  parse(file, state_->parser, json, [&](json::document& document) {
    if (!parts.is_rle) {
      for (json::value polygon : document.get_array()) {
        // One polygon alone is also written without the list around it.
        const bool is_list = starts_with(polygon, '[');
        if (is_list || parts.polygons.empty()) parts.polygons.emplace_back();
        is_list ? read_items(polygon, parts.polygons.back())
                : parts.polygons.back().push_back(item_of(polygon));
      }
      return;
    }
    for (json::field member : document.get_object()) {
      const std::string_view key = member.unescaped_key();
      json::value& value = member.value();
      if (key == "size") read_items(value, parts.size);
      if (key != "counts") continue;
      parts.packed_counts = token_of(value);
      if (!parts.packed_counts.is_string) read_items(value, parts.counts);
    }
  });
  return parts;
}

}  // namespace lockstep::score
