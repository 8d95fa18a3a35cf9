// Turns Python's nested values into the core's tree and back. `lockstep._comm.values` takes apart
// and rebuilds the types that are not built in, each of which is an `optional` with its name.

#include <c10/util/ScopeExit.h>

#include <lockstep/gather.h>

#include "python/src/bindings.h"
#include "python/src/plain_lists.h"

namespace lockstep::python {
namespace {

using detail::Value;
using Kind = Value::Kind;

/// The `width` of a plain value.
enum PlainType : std::uint8_t { kText, kBytes, kBool, kInteger, kReal, kPackedList };

/// The core sorts a map by the text of its keys. Its `bytes` have one of these for each entry, in
/// the dict's own order.
struct KeyInfo {
  std::uint32_t place : 31;
  std::uint32_t is_integer : 1;
};

template <class T>
Value plain(PlainType type, T number) {
  Value value = detail::to_value(number);
  value.width = type;
  return value;
}

template <class T>
T number_in(Value& value) {
  T number{};
  detail::from_value(value, number);
  return number;
}

py::object nested(const char* name) {
  return py::module_::import("lockstep._comm.values").attr(name);
}

class Encoder {
 public:
  /// A gather by id needs each item of a list on its own.
  explicit Encoder(bool packs_lists) : packs_lists_(packs_lists) {}

  Value encode(py::handle object) {
    PyObject* const raw = object.ptr();
    if (PyDict_CheckExact(raw)) return encode_dict(py::reinterpret_borrow<py::dict>(object));
    if (PyList_CheckExact(raw)) return encode_list(object);
    if (PyTuple_CheckExact(raw)) return encode_items(Kind::fields, object);
    if (object.is_none()) return {.kind = Kind::optional};
    if (PyBool_Check(raw)) return plain(kBool, raw == Py_True);
    if (PyLong_CheckExact(raw)) return encode_integer(raw);
    if (PyFloat_CheckExact(raw)) return plain(kReal, PyFloat_AS_DOUBLE(raw));
    if (PyUnicode_CheckExact(raw)) return {.width = kText, .bytes = from_text(object)};
    if (PyBytes_CheckExact(raw)) return {.width = kBytes, .bytes = object.cast<std::string>()};
    if (THPVariable_Check(raw)) return {.kind = Kind::tensor, .tensor = THPVariable_Unpack(raw)};

    const py::tuple parts = nested("take_apart")(object);
    if (parts[0].is_none()) refuse(from_text(parts[1]));
    if (py::len(parts[0]) == 0) return encode(parts[1]);
    Value value{.kind = Kind::optional, .bytes = from_text(parts[0])};
    value.children.push_back(encode(parts[1]));
    return value;
  }

 private:
  static constexpr std::size_t kMostDepth = 100;

  [[noreturn]] void refuse(std::string_view problem) const {
    std::string path = "value";
    for (const auto& [key, index] : std::span(path_).first(std::min<std::size_t>(path_.size(), 12)))
      path += key ? fmt::format("[{}]", std::string(py::repr(key))) : fmt::format("[{}]", index);
    throw ArgumentError(fmt::format("at {}, {}", path, problem));
  }

  Value encode_within(py::handle object, py::handle key, std::size_t index) {
    if (path_.size() == kMostDepth)
      refuse(
          fmt::format("expected at most {} levels, got more. See that it does not contain itself.",
                      kMostDepth));
    path_.emplace_back(key, index);
    Value value = encode(object);
    path_.pop_back();
    return value;
  }

  Value encode_integer(PyObject* number) const {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow != 0)
      refuse("expected an integer of at most 64 bits, got a longer one. Pass it as text.");
    return plain(kInteger, value);
  }

  /// A packed list has two children: its first item, which the core compares with the other ranks'
  /// items on behalf of all, and then the bytes of the whole list.
  Value encode_list(py::handle list) {
    if (!packs_lists_ || !is_worth_packing(list, kMostDepth - path_.size()))
      return encode_items(Kind::list, list);
    Value value{.kind = Kind::list};
    value.children.push_back(encode_within(PyList_GET_ITEM(list.ptr(), 0), {}, 0));
    value.children.push_back({.width = kPackedList, .bytes = pack_list(list)});
    return value;
  }

  Value encode_items(Kind kind, py::handle items) {
    Value value{.kind = kind};
    value.children.reserve(py::len(items));
    for (const py::handle item : items)
      value.children.push_back(encode_within(item, {}, value.children.size()));
    return value;
  }

  /// It lives as long as the key and this object.
  std::string_view text_of_key(py::handle key) {
    const py::handle text =
        PyUnicode_Check(key.ptr()) ? key : integer_keys_.emplace_back(py::str(key));
    Py_ssize_t length = 0;
    const char* const bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
    if (bytes != nullptr) return {bytes, static_cast<std::size_t>(length)};
    PyErr_Clear();
    refuse("expected keys of valid Unicode, got one with a surrogate. Use a list of pairs.");
  }

  Value encode_dict(const py::dict& dict) {
    struct Entry {
      std::string_view key;
      py::handle object_key;
      py::handle item;
      std::size_t position;
    };
    c10::SmallVector<Entry, 8> entries;
    for (const auto [key, item] : dict) {
      if (!PyUnicode_Check(key.ptr()) && !PyLong_CheckExact(key.ptr()))
        refuse(fmt::format("expected keys of str or int, got {}. Use a list of pairs.",
                           Py_TYPE(key.ptr())->tp_name));
      entries.push_back({text_of_key(key), key, item, entries.size()});
    }
    std::ranges::sort(entries, {}, &Entry::key);
    Value value{.kind = Kind::map, .bytes = std::string(entries.size() * sizeof(KeyInfo), '\0')};
    value.children.reserve(entries.size());
    for (const Entry& entry : entries) {
      const KeyInfo info{static_cast<std::uint32_t>(value.children.size()),
                         PyLong_CheckExact(entry.object_key.ptr()) != 0};
      std::memcpy(&value.bytes[entry.position * sizeof(info)], &info, sizeof(info));
      value.children.push_back(encode_within(entry.item, entry.object_key, 0));
      value.children.back().key = entry.key;
    }
    return value;
  }

  bool packs_lists_;
  std::vector<py::object> integer_keys_;
  /// The key of each step, or else its index.
  std::vector<std::pair<py::handle, std::size_t>> path_;
};

class Decoder {
 public:
  py::object decode(Value& value) {
    switch (value.kind) {
      case Kind::tensor:
        return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(value.tensor)));
      case Kind::plain:
        return decode_plain(value);
      case Kind::map:
        return decode_dict(value);
      case Kind::fields:
        return py::tuple(decode_items(value));
      case Kind::optional:
        if (value.children.empty()) return py::none();
        return nested("rebuild")(to_text(value.bytes), decode(value.children.front()));
      default:
        return decode_items(value);
    }
  }

 private:
  static py::object decode_plain(Value& value) {
    if (value.width == kBool) return py::bool_(number_in<bool>(value));
    if (value.width == kInteger) return py::int_(number_in<std::int64_t>(value));
    if (value.width == kReal) return py::float_(number_in<double>(value));
    if (value.width == kBytes) return py::bytes(value.bytes);
    return to_text(value.bytes);
  }

  py::list decode_items(Value& value) {
    py::list items;
    for (Value& each : value.children) {
      // Freed while it is in the cache, and so that the next objects can have its memory.
      Value child = std::move(each);
      if (child.kind == Kind::plain && child.width == kPackedList) {
        replace_last_item(items, child.bytes);
      } else {
        items.append(decode(child));
      }
    }
    return items;
  }

  py::dict decode_dict(Value& value) {
    py::dict dict;
    for (std::size_t position = 0; position < value.children.size(); ++position) {
      KeyInfo info{};
      std::memcpy(&info, &value.bytes[position * sizeof(info)], sizeof(info));
      Value& child = value.children[info.place];
      auto& [text, cached] = keys_[(position * 8 + child.key.size()) % keys_.size()];
      if (!cached || text != child.key) cached = to_text(text = child.key);
      const py::object key = info.is_integer != 0 ? py::int_(cached) : cached;
      dict[key] = decode(child);
    }
    return dict;
  }

  /// Recent keys, which records then share.
  std::array<std::pair<std::string, py::object>, 64> keys_;
};

py::object gather(const Group& group, py::handle object, bool concatenates,
                  const std::optional<at::Tensor>& ids, const GatherOptions& options,
                  CallSite site) {
  using enum detail::Arrangement;
  Value value = Encoder(/*packs_lists=*/!ids).encode(object);
  const bool is_whole = !ids && !concatenates;
  if (is_whole) {
    // The ranks' lists need not agree in what they hold.
    Value list{.kind = Kind::list};
    list.children.push_back(std::move(value));
    value = std::move(list);
  }
  std::optional<Value> gathered;
  {
    const py::gil_scoped_release no_gil;
    // The value is only lent, so that its tensors are let go of with the GIL, which they would each
    // take.
    gathered =
        detail::gather_value(group,
                             ids            ? by_id
                             : concatenates ? concatenated
                                            : by_rank,
                             typeid(PyObject), value, detail::to_value(ids.value_or(at::Tensor())),
                             options, std::move(site));
  }
  value = {};
  if (!gathered) return py::none();
  for (Value& list : is_whole ? std::span(gathered->children) : std::span<Value>())
    list = Value(std::move(list.children.front()));
  // All that is made here stays alive, so the collections that it would set off could free nothing.
  const auto collect_again = c10::make_scope_exit([was_on = PyGC_Disable()] {
    if (was_on != 0) PyGC_Enable();
  });
  return Decoder().decode(*gathered);
}

}  // namespace

void bind_gather(py::module_& module) {
  module.def("gather", gather);
}

}  // namespace lockstep::python
