#pragma once

#include "python/src/casters.h"
#include "sharding/src/model/model_view.h"

namespace lockstep::python {

/// The names under which `torch.compile` and activation checkpointing keep what they wrap.
inline constexpr std::array<std::string_view, 2> kWrappers{"_orig_mod",
                                                           "_checkpoint_wrapped_module"};

/// Buffers that a `state_dict` leaves out: replicas share them, but files do not hold them.
enum class Transient { included, left_out };

/// A `torch.nn.Module` as it is now, which can be read without the GIL. It does not keep the module
/// alive. Wrappers add nothing to names.
detail::ModuleView::Ptr view_module(py::handle module, Transient transient);

/// The same of a module, or of a list of tensors.
detail::ModelView view_model(py::handle model, Transient transient);

}  // namespace lockstep::python
