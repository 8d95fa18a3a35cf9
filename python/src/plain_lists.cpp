#include "python/src/plain_lists.h"

#include <marshal.h>

#include <algorithm>
#include <span>

namespace lockstep::python {
namespace {

std::span<PyObject*> items_of(PyObject* list_or_tuple) {
  return {PySequence_Fast_ITEMS(list_or_tuple),
          static_cast<std::size_t>(PySequence_Fast_GET_SIZE(list_or_tuple))};
}

bool is_scalar(PyObject* object) {
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }
  return PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) || object == Py_None ||
         PyBool_Check(object) || PyBytes_CheckExact(object);
}

/// Whether `object` is built in throughout. Its dicts must have the keys of `model`'s in their
/// order, and its tuples their lengths, but within a list each item is its own model.
bool is_built_like(PyObject* object, PyObject* model, std::size_t depth) {
  if (is_scalar(object)) return true;
  if (depth == 0) return false;
  if (PyList_CheckExact(object)) {
    return std::ranges::all_of(
        items_of(object), [&](PyObject* item) { return is_built_like(item, item, depth - 1); });
  }
  if (Py_TYPE(object) != Py_TYPE(model)) return false;
  if (PyTuple_CheckExact(object)) {
    return std::ranges::equal(
        items_of(object), items_of(model),
        [&](PyObject* item, PyObject* its) { return is_built_like(item, its, depth - 1); });
  }
  if (!PyDict_CheckExact(object) || PyDict_GET_SIZE(object) != PyDict_GET_SIZE(model)) return false;
  struct Cursor {
    Py_ssize_t position = 0;
    PyObject* key = nullptr;
    PyObject* item = nullptr;

    bool advance(PyObject* dict) { return PyDict_Next(dict, &position, &key, &item) != 0; }
  };
  for (Cursor own, its; own.advance(object) && its.advance(model);) {
    if (!PyUnicode_CheckExact(own.key) || !PyUnicode_CheckExact(its.key) ||
        (own.key != its.key && PyUnicode_Compare(own.key, its.key) != 0) ||
        !is_built_like(own.item, its.item, depth - 1)) {
      return false;
    }
  }
  return true;
}

pybind11::object checked(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace

bool is_worth_packing(pybind11::handle list, std::size_t depth) {
  constexpr std::size_t kLeastItems = 8;
  const std::span<PyObject*> items = items_of(list.ptr());
  return depth > 0 && items.size() >= kLeastItems &&
         std::ranges::all_of(
             items, [&](PyObject* item) { return is_built_like(item, items.front(), depth - 1); });
}

std::string pack_list(pybind11::handle list) {
  // The newest version that every supported Python reads.
  constexpr int kVersion = 4;
  return pybind11::bytes(checked(PyMarshal_WriteObjectToString(list.ptr(), kVersion)));
}

void replace_last_item(const pybind11::list& items, std::string_view packed) {
  const pybind11::object more = checked(
      PyMarshal_ReadObjectFromString(packed.data(), static_cast<Py_ssize_t>(packed.size())));
  const Py_ssize_t end = PyList_GET_SIZE(items.ptr());
  if (PyList_SetSlice(items.ptr(), end - 1, end, more.ptr()) != 0)
    throw pybind11::error_already_set();
}

}  // namespace lockstep::python
