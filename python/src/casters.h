#pragma once

// How arguments cross from Python. A bad value throws an `ArgumentError`.

#include <pybind11/chrono.h>
#include <pybind11/complex.h>
#include <pybind11/stl/filesystem.h>
#include <pybind11/typing.h>

#include <fmt/ranges.h>
#include <torch/csrc/autograd/python_variable.h>

#include <lockstep/data_parallel.h>
#include <lockstep/detection.h>
#include <lockstep/profile.h>
#include <lockstep/tagging.h>

#include "python/src/interpreter.h"

namespace lockstep::python {

/// A tensor, or for None an undefined one.
struct TensorArgument : at::Tensor {};

/// A list of those.
struct TensorArguments : std::vector<at::Tensor> {};

/// PyTorch's caster cannot read an `at::Scalar`.
using Number = std::variant<std::int64_t, double, std::complex<double>>;

inline at::Scalar scalar_of(const Number& number) {
  if (const auto* complex = std::get_if<std::complex<double>>(&number))
    return c10::complex<double>(*complex);
  return number.index() == 0 ? at::Scalar(std::get<0>(number)) : at::Scalar(std::get<1>(number));
}

/// Python gives and gets an enum as the name of its value.
template <class Enum>
struct EnumCaster {
  PYBIND11_TYPE_CASTER(Enum, py::detail::const_name("str"));

  bool load(py::handle source, bool /*convert*/) {
    const auto& names = py::detail::type_caster<Enum>::kNames;
    for (std::size_t i = 0; i < names.size() && PyUnicode_Check(source.ptr()); ++i) {
      value = static_cast<Enum>(i);
      if (PyUnicode_CompareWithASCIIString(source.ptr(), names[i]) == 0) return true;
    }
    throw ArgumentError(fmt::format("expected one of '{}', got {}. Correct it.",
                                    fmt::join(names, "', '"), from_text(py::repr(source))));
  }

  static py::handle cast(Enum source, py::return_value_policy /*policy*/, py::handle /*parent*/) {
    return py::str(py::detail::type_caster<Enum>::kNames.at(static_cast<int>(source))).release();
  }
};

}  // namespace lockstep::python

/// Lists the names in the order of the enum's values.
#define LOCKSTEP_BY_NAME(Enum, ...)                    \
  template <>                                          \
  struct pybind11::detail::type_caster<lockstep::Enum> \
      : lockstep::python::EnumCaster<lockstep::Enum> { \
    static constexpr std::array kNames{__VA_ARGS__};   \
  }

LOCKSTEP_BY_NAME(Reduce, "sum", "mean", "min", "max", "product");
LOCKSTEP_BY_NAME(Bottleneck, "none", "slow_rank", "loader", "link", "uneven_steps", "weights");
LOCKSTEP_BY_NAME(Buffers, "checked", "local", "broadcast", "average");
LOCKSTEP_BY_NAME(Merge, "sum", "min", "max", "concatenate");
LOCKSTEP_BY_NAME(BoxFormat, "xyxy", "xywh", "cxcywh");
LOCKSTEP_BY_NAME(IouType, "bbox", "segm", "keypoints");
LOCKSTEP_BY_NAME(TagScheme, "iob1", "iob2", "ioe1", "ioe2", "iobes", "bilou");

// NOLINTBEGIN(readability-identifier-naming): pybind11 has fixed these names.
namespace pybind11::detail {

/// Python passes the label, which may be anything that prints, and the line is found here.
template <>
struct type_caster<lockstep::CallSite> {
  PYBIND11_TYPE_CASTER(lockstep::CallSite, const_name("str"));

  bool load(handle label, bool /*convert*/) {
    value = lockstep::python::caller();
    const str text(label);
    if (PyUnicode_GET_LENGTH(text.ptr()) > 0) value.label = lockstep::python::from_text(text);
    return true;
  }
};

template <>
struct type_caster<lockstep::python::TensorArgument> {
  PYBIND11_TYPE_CASTER(lockstep::python::TensorArgument, const_name("torch.Tensor | None"));

  bool load(handle source, bool /*convert*/) {
    if (source.is_none()) return true;
    if (!THPVariable_Check(source.ptr())) {
      throw lockstep::python::ArgumentError(
          fmt::format("expected a tensor, got a value of the type {}. Convert it with "
                      "torch.as_tensor, or use gather_by_rank, which takes text and nested values.",
                      Py_TYPE(source.ptr())->tp_name));
    }
    value = {THPVariable_Unpack(source.ptr())};
    return true;
  }
};

template <>
struct type_caster<lockstep::python::TensorArguments>
    : list_caster<lockstep::python::TensorArguments, lockstep::python::TensorArgument> {};

template <>
struct type_caster<lockstep::StateValue> {
  PYBIND11_TYPE_CASTER(lockstep::StateValue, const_name("int | float | str | torch.Tensor"));

  /// By the exact type, since a tensor of one element would pass for a number.
  bool load(handle source, bool /*convert*/) {
    if (THPVariable_Check(source.ptr())) {
      value = THPVariable_Unpack(source.ptr());
    } else if (PyUnicode_Check(source.ptr())) {
      value = lockstep::python::from_text(source);
    } else if (PyFloat_Check(source.ptr())) {
      value = source.cast<double>();
    } else {
      value = source.cast<std::int64_t>();
    }
    return true;
  }

  static handle cast(const lockstep::StateValue& source, return_value_policy /*policy*/,
                     handle /*parent*/) {
    if (const auto* text = std::get_if<std::string>(&source))
      return lockstep::python::to_text(*text).release();
    return std::visit([](const auto& held) { return pybind11::cast(held).release(); }, source);
  }
};

}  // namespace pybind11::detail
// NOLINTEND(readability-identifier-naming)
