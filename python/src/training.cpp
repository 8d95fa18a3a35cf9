#include <ATen/record_function.h>

#include <lockstep/sampler.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "sharding/src/reducer/data_parallel_impl.h"
#include "sharding/src/sampler/shares.h"

namespace lockstep::python {
namespace {

using detail::DataParallelAccess;

/// A `FillerMark` that lives from a `set` to the next `close`.
struct OptionalMark {
  std::unique_ptr<FillerMark> mark;

  void set(bool is_filler) { mark = std::make_unique<FillerMark>(is_filler); }
  void close() { mark.reset(); }
};

DataParallel wrap_model(py::handle model, const Group& group, const DataParallelOptions& options,
                        CallSite site) {
  detail::ModelView view = view_model(model, Transient::included);
  const py::gil_scoped_release no_gil;
  return DataParallelAccess::wrap(std::make_shared<detail::DataParallelImpl>(
      detail::CheckedGroup::of(group), std::move(view), options, std::move(site)));
}

auto run_pass(const DataParallel& parallel, std::optional<at::Tensor> loss,
              std::optional<double> weight, std::optional<at::Tensor> weight_tensor, bool is_summed,
              bool is_last, std::string problem, const CallSite& site) {
  const StepResult result = DataParallelAccess::impl(parallel)->run(
      {std::move(loss), weight.has_value(), weight.value_or(0), std::move(weight_tensor), is_summed,
       is_last, std::move(problem), run_backward},
      site);
  return std::tuple(result.total_weight, result.overflowed, result.mean_loss);
}

/// The number of steps so far, and a parameter with a gradient from a local backward since, if any.
std::pair<std::int64_t, std::string> find_local_gradient(const DataParallel& parallel) {
  detail::DataParallelImpl& impl = *DataParallelAccess::impl(parallel);
  const std::vector<detail::NamedTensor>& parameters = impl.replica().parameters;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (impl.carried().has_local_gradient(i) && parameters[i].tensor.grad().defined())
      return {impl.steps_ended(), parameters[i].name};
  }
  return {impl.steps_ended(), ""};
}

/// The parameters whose gradients the last step left in parts, with their names.
std::vector<std::pair<std::string, at::Tensor>> parameters_in_parts(const DataParallel& parallel) {
  detail::DataParallelImpl& impl = *DataParallelAccess::impl(parallel);
  const std::vector<detail::NamedTensor>& parameters = impl.replica().parameters;
  std::vector<std::pair<std::string, at::Tensor>> found;
  for (std::size_t i = 0; i < parameters.size() && impl.group().size() > 1; ++i) {
    if (impl.sharded_params().is_sharded(i) && parameters[i].tensor.requires_grad())
      found.emplace_back(parameters[i].name, parameters[i].tensor);
  }
  return found;
}

/// The running pass's factor, and whether its gradients count as zeros. Unset outside a pass.
std::optional<std::pair<double, std::variant<bool, at::Tensor>>> pass_scale(
    const DataParallel& parallel) {
  const detail::PassScale* const scale = DataParallelAccess::impl(parallel)->pass_scale();
  if (scale == nullptr) return std::nullopt;
  if (scale->has_zero_weight_on_device.defined())
    return {{scale->factor, scale->has_zero_weight_on_device}};
  return {{scale->factor, scale->has_zero_weight}};
}

/// Collective. As before a checkpoint: throws if the replicas differ by more than rounding.
void resolve_drift(const DataParallel& parallel, CallSite site) {
  detail::DataParallelImpl& impl = *DataParallelAccess::impl(parallel);
  const detail::CollectiveCall call{.operation = "Trainer", .site = std::move(site)};
  const std::vector<detail::NamedTensor>& parameters = impl.replica().parameters;
  detail::resolve_drift_to_save(impl.group(), call, parameters,
                                detail::find_drifted(impl.group(), call, parameters));
}

/// Collective. Gives every rank the parameters and buffers of rank 0.
void share_replica(py::handle model, const Group& group, CallSite site) {
  const detail::ModelView replica = view_model(model, Transient::included);
  const py::gil_scoped_release no_gil;
  const c10::NoGradGuard no_grad;
  detail::CheckedGroup& ranks = detail::CheckedGroup::of(group);
  const detail::CollectiveCall call{.operation = "Trainer", .site = std::move(site)};
  replica.require_same_structure(ranks, call);
  replica.broadcast(ranks, call);
}

/// Collective. For a loader whose order is not a `Sampler`'s.
std::unique_ptr<detail::Shares> make_shares(const Group& group, std::int64_t batch_size,
                                            const std::vector<double>& shares, CallSite site) {
  const py::gil_scoped_release no_gil;
  detail::CheckedGroup& ranks = detail::CheckedGroup::of(group);
  detail::CollectiveCall call{.operation = "prepare", .site = std::move(site)};
  std::unique_ptr<detail::Shares> result;
  call.attempt([&] {
    result = std::make_unique<detail::Shares>(
        ranks, batch_size, SamplerOptions{.global_batch_size = batch_size, .shares = shares});
  });
  ranks.check(call);
  return result;
}

}  // namespace

void bind_training(py::module_& module) {
  module.attr("WRAPPERS") = kWrappers;
  bind_class<DataParallel>(module, "DataParallel")
      .def(py::init(&wrap_model))
      .def("run_pass", run_pass, WithoutGil())
      .def("clip_grad_norm", &DataParallel::clip_grad_norm, WithoutGil())
      .def("loss_scale", &DataParallel::loss_scale)
      .def("pass_scale", pass_scale)
      .def("final_factor",
           [](const DataParallel& parallel) {
             return DataParallelAccess::impl(parallel)->final_factor();
           })
      .def("find_local_gradient", find_local_gradient)
      .def("parameters_in_parts", parameters_in_parts)
      .def("resolve_drift", resolve_drift, WithoutGil())
      .def("refuse_local_backward",
           [](const DataParallel& parallel) {
             DataParallelAccess::impl(parallel)->carried().set_local_backward(
                 detail::LocalBackward::refused, [](const std::string& cause) {
                   const py::gil_scoped_acquire gil;
                   py::module_::import("lockstep._support.errors")
                       .attr("raise_locally")("backward", to_text(cause));
                 });
           })
      .def("verify_replicas",
           py::overload_cast<const Group&, CallSite>(&DataParallel::verify_replicas, py::const_),
           WithoutGil())
      .def("unused_parameters", &DataParallel::unused_parameters);

  module.def("share_replica", share_replica);
  module.def("while_loading", [](const py::object& load, const py::object& rows) {
    // Under the name by which profilers know the wait for PyTorch's loader.
    RECORD_USER_SCOPE("enumerate(DataLoader)#lockstep");
    return load(rows);
  });
  module.def("is_filler", &is_filler);
  py::class_<OptionalMark>(module, "FillerMark")
      .def(py::init())
      .def("set", &OptionalMark::set)
      .def("close", &OptionalMark::close);

  bind_class<detail::Shares>(module, "Shares")
      .def(py::init(&make_shares))
      .def("own_part",
           [](detail::Shares& shares, std::int64_t loop, std::int64_t batch, std::int64_t rows) {
             const detail::Shares::Part part = shares.own_part({loop, batch}, rows);
             return std::tuple(part.first, part.first + part.count, part.is_filler);
           })
      .def("balance", &detail::Shares::balance, WithoutGil())
      .def("rows_per_rank", &detail::Shares::rows_per_rank, WithoutGil());

  bind_class<Sampler::Epoch>(module, "Epoch")
      .def(
          "share",
          [](const Sampler::Epoch& epoch, std::int64_t index) {
            const Sampler::Epoch::Share share = epoch.share(index);
            return std::tuple(share.rows, share.is_filler, share.is_even);
          },
          WithoutGil())
      .def("size", &Sampler::Epoch::size)
      .def("at", &Sampler::Epoch::operator[], WithoutGil());
  bind_class<Sampler>(module, "Sampler")
      .def(py::init<std::int64_t, const Group&, const SamplerOptions&, CallSite>(), WithoutGil())
      .def("num_batches", &Sampler::num_batches)
      .def("balance", &Sampler::balance, WithoutGil())
      .def("rows_per_rank", &Sampler::rows_per_rank, WithoutGil())
      .def("epoch", &Sampler::epoch);
}

}  // namespace lockstep::python
