#include "python/src/interpreter.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/internal/text.h"
#include "comm/src/backends/c10d/gloo.h"
#include "comm/src/bootstrap/launcher_info.h"
#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/util/polling.h"
#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

/// Whether the interpreter still takes calls from other threads.
std::atomic<bool> is_attached = false;

/// What Ctrl-C raised in a wait. The core may throw an error of its own in its place.
std::optional<py::error_already_set>& interruption() {
  static auto* const pending = new std::optional<py::error_already_set>;
  return *pending;
}

py::object runtime(const char* name) {
  return py::module_::import("lockstep._support.runtime").attr(name);
}

void check_signals() {
  with_gil([] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set(interruption().emplace());
  });
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size) {
  return with_gil([&] {
    return runtime("make_gloo")(store, rank, size).cast<c10::intrusive_ptr<c10d::Backend>>();
  });
}

py::object original_of(const Error& error) {
  try {
    if (error.details().original) std::rethrow_exception(error.details().original);
  } catch (const PythonError& raised) {
    return raised.original.value();
  } catch (...) {
    return py::none();
  }
  return py::none();
}

void raise(const py::handle exception) {
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
}

void raise_as(const char* name, const Error& error) {
  constexpr std::array kKinds{"failure",  "mismatch", "early_exit",
                              "deadlock", "timeout",  "backend"};
  const Error::Details& details = error.details();
  raise(runtime("make_error")(
      name, to_text(error.what()), kKinds.at(static_cast<int>(details.kind)), details.ranks,
      to_text(details.call), to_text(details.cause), to_text(details.type), original_of(error)));
}

void translate(std::exception_ptr thrown) {
  if (const auto interrupted = std::exchange(interruption(), std::nullopt))
    return raise(interrupted->value());
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const MismatchError& error) {
    raise_as("MismatchError", error);
  } catch (const CommunicationError& error) {
    raise_as("CommunicationError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  } catch (const ArgumentError& refusal) {
    raise(runtime("ArgumentError")(to_text(refusal.what())));
  } catch (const PythonError& error) {
    raise(error.original.value());
  }
}

void translate_torchs(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  if (interruption()) return translate(thrown);
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);
  }
}

struct SourceFile {
  /// Empty for a file that messages do not show.
  std::string name;
  bool is_users;
};

const SourceFile& source_file(PyObject* path) {
  // Never destroyed, and it keeps its keys, so that no other name takes their addresses.
  static auto& known = *new std::unordered_map<PyObject*, SourceFile>;
  if (const auto found = known.find(path); found != known.end()) return found->second;
  const auto [name, is_users] =
      runtime("describe_file")(py::handle(path)).cast<std::pair<py::str, bool>>();
  return known.emplace(Py_NewRef(path), SourceFile{from_text(name), is_users}).first->second;
}

bool has_other_threads() {
  return with_gil([] { return runtime("has_other_threads")().cast<bool>(); });
}

const py::object& with_traceback(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

}  // namespace

PythonError::PythonError(const py::error_already_set& error)
    : ExternalException(from_text(error.type().attr("__name__")),
                        from_text(runtime("summarize")(with_traceback(error)))),
      original(error) {}

void run_backward(const at::Tensor& loss, const at::Tensor& seed) {
  try {
    loss.backward(seed);
  } catch (python_error& error) {
    with_gil([&] {
      error.restore();
      throw py::error_already_set();
    });
  } catch (const py::error_already_set&) {
    with_gil([] { throw; });
  }
}

py::str to_text(std::string_view bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogateescape"));
}

std::string from_text(py::handle text) {
  PyObject* const bytes = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
  if (bytes == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(bytes);
}

CallSite caller() {
  const auto own = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  for (const bool of_main_thread : {false, true}) {
    std::optional<CallSite> library;
    py::object held =
        of_main_thread ? runtime("main_frame")() : own(PyThreadState_GetFrame(PyThreadState_Get()));
    while (held && !held.is_none()) {
      auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      PyCodeObject* const code = PyFrame_GetCode(frame);
      const py::object held_code = own(code);
      const SourceFile& file = source_file(code->co_filename);
      if (file.is_users) {
        CallSite site = CallSite::at(file.name.c_str(), PyFrame_GetLineNumber(frame));
        site.library_file = library ? library->file() : nullptr;
        site.library_line = library ? library->line() : 0;
        return site;
      }
      if (!library && !file.name.empty())
        library = CallSite::at(file.name.c_str(), PyFrame_GetLineNumber(frame));
      held = own(PyFrame_GetBack(frame));
    }
    if (library) return *library;
  }
  return CallSite::at("<no Python caller>", 0);
}

void bind_runtime(py::module_& module) {
  // For all modules, since the back end's errors leave through PyTorch's.
  py::register_exception_translator(translate);
  py::register_local_exception_translator(translate_torchs);
  is_attached = true;
  detail::speaks_python = true;
  detail::interrupt_check = check_signals;
  detail::has_other_threads = has_other_threads;
  detail::make_gloo = make_gloo;
  detail::message_sink() = [to_stderr = detail::message_sink()](std::string_view text,
                                                                detail::MessageKind kind) {
    if (!is_attached) return to_stderr(text, kind);
    const py::gil_scoped_acquire gil;
    const py::error_scope any_error_under_way;
    try {
      const CallSite site = caller();
      kind == detail::MessageKind::advice
          ? runtime("warn")(to_text(text), to_text(site.file()), site.line())
          : runtime("log")(to_text(text));
    } catch (py::error_already_set& error) {
      // The other ranks count on this one to go on with its call.
      error.discard_as_unraisable("a message of Lockstep's");
    }
  };

  module.def("detach", [] {
    is_attached = false;
    detail::interrupt_check = nullptr;
    detail::has_other_threads = nullptr;
  });
  module.def("announce_uncaught", [](const py::str& message, bool is_ours, bool is_early_exit,
                                     const py::object& print) {
    const std::string text = from_text(message);
    const auto print_with_gil = callback<void>(print);
    const py::gil_scoped_release no_gil;
    if (!is_ours) return detail::announce_uncaught(std::runtime_error(text), print_with_gil);
    const auto kind = is_early_exit ? Error::Kind::early_exit : Error::Kind::failure;
    detail::announce_uncaught(Error(text, {.kind = kind, .cause = text}), print_with_gil);
  });
  module.def("caller", [] {
    const CallSite site = caller();
    return std::pair(to_text(site.file()), site.line());
  });
  module.def("process_rank", [] { return detail::process_rank; });
  module.def("announces_others", &detail::LauncherInfo::announces_others);
  module.def("was_started_by_launcher", &detail::LauncherInfo::was_started_by_launcher);
}

}  // namespace lockstep::python
