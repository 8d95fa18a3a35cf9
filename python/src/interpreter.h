#pragma once

#include <functional>
#include <memory>

#include <torch/csrc/utils/pybind.h>

#include <lockstep/call_site.h>

#include "comm/internal/errors.h"

// How the core and the interpreter call each other. No call into the core holds the GIL, since the
// core's threads may need it, to free a tensor or to log, while the caller waits for them.

namespace lockstep::python {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// For a caller that may or may not hold the GIL.
class GilReleased {
 public:
  GilReleased() {
    if (PyGILState_Check() != 0) release_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> release_;
};

/// A Python exception on its way through the core.
class PythonError : public detail::ExternalException {
 public:
  /// Needs the GIL.
  explicit PythonError(const py::error_already_set& error);

  py::error_already_set original;
};

/// A bad argument that no other rank has heard of yet. The package tells the other ranks.
struct ArgumentError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Runs `work` with the GIL, from any thread.
template <class Work>
auto with_gil(const Work& work) {
  const py::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const py::error_already_set& error) {
    throw PythonError(error);
  }
}

/// Keeps Python objects where they may be copied and dropped without the GIL.
template <class Objects>
std::shared_ptr<Objects> share(Objects objects) {
  return {new Objects(std::move(objects)), [](Objects* own) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete own;
          }};
}

/// A Python function as one that the core may copy and call without the GIL.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> callback(const py::object& function) {
  return [function = share(function)](Arguments... arguments) {
    return with_gil([&] { return (*function)(arguments...).template cast<Result>(); });
  };
}

/// Runs autograd, and throws what Python's hooks and functions raise as a `PythonError`.
void run_backward(const at::Tensor& loss, const at::Tensor& seed);

/// Bytes that are not UTF-8 come through both ways.
py::str to_text(std::string_view bytes);
std::string from_text(py::handle text);

/// The user's innermost line, with that of a library other than Lockstep and PyTorch that it has
/// called. A thread with neither, such as autograd's, works for the main thread, and gets that
/// one's.
CallSite caller();

}  // namespace lockstep::python
