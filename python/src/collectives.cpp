#include <lockstep/differentiable.h>

#include "comm/internal/group.h"
#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

/// A collective's parameter as Python passes it: any tensor may be None.
template <class Parameter>
using Passed =
    std::conditional_t<std::is_same_v<Parameter, const at::Tensor&>, const TensorArgument&,
                       std::conditional_t<std::is_same_v<Parameter, const std::vector<at::Tensor>&>,
                                          const TensorArguments&, Parameter>>;

template <class Result, class... Parameters>
auto collective(Result (Group::*method)(Parameters...) const) {
  return [method](const Group& group, Passed<Parameters>... arguments) {
    const py::gil_scoped_release no_gil;
    return (group.*method)(std::move(arguments)...);
  };
}

/// With the group first, as the others have it.
template <class Result, class... Parameters>
auto collective(Result (*function)(const at::Tensor&, const Group&, Parameters...)) {
  return [function](const Group& group, const TensorArgument& tensor,
                    Passed<Parameters>... arguments) {
    const py::gil_scoped_release no_gil;
    return function(tensor, group, std::move(arguments)...);
  };
}

/// Picks the form for tensors, where there is one for numbers too.
template <class Result, class... Parameters>
using OfTensor = Result (Group::*)(const at::Tensor&, Parameters..., CallSite) const;

/// Collective. Takes the place of a call that this rank cannot make, and throws on every rank.
py::typing::NoReturn fail_all(const Group& group, const std::string& operation,
                              const py::str& problem, CallSite site) {
  detail::CollectiveCall call{
      .operation = operation, .site = std::move(site), .error = from_text(problem)};
  {
    const py::gil_scoped_release no_gil;
    detail::CheckedGroup::of(group).check(call);
  }
  return {};
}

/// Collective. Python's numbers mix, so the ranks first agree on a `dtype` that holds each one's.
at::ScalarType widest_type(const Group& group, const std::string& operation, at::ScalarType dtype,
                           CallSite site) {
  detail::CollectiveCall call{.operation = operation, .site = std::move(site)};
  call.header.set(detail::CheckHeader::any, dtype == at::kDouble);
  call.header.count = dtype == at::kLong ? 1 : 0;
  const detail::CheckHeader all = detail::CheckedGroup::of(group).check(call);
  return all.has(detail::CheckHeader::any) ? at::kDouble : all.count > 0 ? at::kLong : at::kBool;
}

}  // namespace

void bind_collectives(py::module_& module) {
  bind_class<Pending>(module, "Pending")
      .def("is_ready", &Pending::is_ready, WithoutGil())
      .def("get", &Pending::wait, WithoutGil());
  bind_class<PendingTensor, Pending>(module, "PendingTensor")
      .def("get", &PendingTensor::get, WithoutGil());
  bind_class<PendingTensors, Pending>(module, "PendingTensors")
      .def("get", &PendingTensors::get, WithoutGil());

  bind_class<Group>(module, "Group")
      .def("rank", &Group::rank)
      .def("size", &Group::size)
      .def("device", &Group::device)
      .def("node", &Group::node)
      .def("fail_all", fail_all)
      .def("widest_type", widest_type, WithoutGil())
      .def("broadcast", collective(OfTensor<void, int>{&Group::broadcast}))
      .def("all_reduce", collective(OfTensor<void, Reduce>{&Group::all_reduce}))
      .def("reduce", collective(OfTensor<void, Reduce, int>{&Group::reduce}))
      .def("all_gather", collective(OfTensor<at::Tensor>{&Group::all_gather}))
      .def("gather", collective(OfTensor<at::Tensor, int>{&Group::gather}))
      .def("split", collective(&Group::split))
      .def("split_every", collective(&Group::split_every))
      .def("subgroup", collective(&Group::subgroup))
      .def(
          "allocate_shared",
          [](const Group& group, const std::vector<std::int64_t>& shape, at::ScalarType dtype,
             CallSite site) { return group.allocate_shared(shape, dtype, std::move(site)); },
          WithoutGil())
      .def("barrier", collective(&Group::barrier))
      .def("all_gather_into", collective(&Group::all_gather_into))
      .def("all_gather_ragged", collective(&Group::all_gather_ragged))
      .def("gather_ragged", collective(&Group::gather_ragged))
      .def("scatter", collective(&Group::scatter))
      .def("reduce_scatter", collective(&Group::reduce_scatter))
      .def("reduce_scatter_into", collective(&Group::reduce_scatter_into))
      .def("all_to_all", collective(&Group::all_to_all))
      .def("all_to_all_ragged", collective(&Group::all_to_all_ragged))
      .def("send", collective(&Group::send))
      .def("recv", collective(&Group::recv))
      .def("barrier_async", collective(&Group::barrier_async))
      .def("broadcast_async", collective(&Group::broadcast_async))
      .def("all_reduce_async", collective(&Group::all_reduce_async))
      .def("reduce_async", collective(&Group::reduce_async))
      .def("all_gather_async", collective(&Group::all_gather_async))
      .def("all_gather_into_async", collective(&Group::all_gather_into_async))
      .def("all_gather_ragged_async", collective(&Group::all_gather_ragged_async))
      .def("gather_async", collective(&Group::gather_async))
      .def("gather_ragged_async", collective(&Group::gather_ragged_async))
      .def("scatter_async", collective(&Group::scatter_async))
      .def("reduce_scatter_async", collective(&Group::reduce_scatter_async))
      .def("reduce_scatter_into_async", collective(&Group::reduce_scatter_into_async))
      .def("all_to_all_async", collective(&Group::all_to_all_async))
      .def("all_to_all_ragged_async", collective(&Group::all_to_all_ragged_async))
      .def("send_async", collective(&Group::send_async))
      .def("recv_async", collective(&Group::recv_async))
      .def("differentiable_all_gather", collective(&differentiable::all_gather))
      .def("differentiable_all_gather_ragged", collective(&differentiable::all_gather_ragged))
      .def("differentiable_all_reduce", collective(&differentiable::all_reduce))
      .def("differentiable_reduce_scatter", collective(&differentiable::reduce_scatter));
}

}  // namespace lockstep::python
