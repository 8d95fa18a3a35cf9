#include <lockstep/sampler.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "sharding/src/reducer/data_parallel_impl.h"

namespace lockstep::python {
namespace {

using detail::DataParallelAccess;

DataParallel wrap_model(py::handle model, const Group& group, std::int64_t bucket_bytes,
                        bool bfloat16_transfer,
                        std::optional<std::pair<double, std::int64_t>> loss_scaling,
                        bool check_replicas, Named<Buffers> buffers, bool report_loss,
                        CallSite site) {
  DataParallelOptions options{bucket_bytes,   bfloat16_transfer, {},
                              check_replicas, buffers.value,     report_loss};
  if (loss_scaling) options.loss_scaling = {loss_scaling->first, loss_scaling->second};
  detail::ModelView view = view_model(model, Transient::included);
  const py::gil_scoped_release no_gil;
  return DataParallelAccess::wrap(std::make_shared<detail::DataParallelImpl>(
      detail::GroupAccess::state(group), std::move(view), options, std::move(site)));
}

auto run_pass(const DataParallel& parallel, std::optional<at::Tensor> loss, double weight,
              std::optional<at::Tensor> weight_tensor, bool is_summed, bool is_last,
              std::string problem, const CallSite& site) {
  const StepResult result = DataParallelAccess::impl(parallel)->run(
      {std::move(loss), weight, std::move(weight_tensor), is_summed, is_last, std::move(problem),
       run_backward},
      site);
  return std::tuple(result.total_weight, result.overflowed, result.mean_loss);
}

Sampler make_sampler(std::int64_t num_samples, const Group& group, std::int64_t global_batch_size,
                     bool shuffle, std::uint64_t seed, bool drop_last,
                     std::int64_t min_rows_per_rank, const TensorArgument& weights,
                     const TensorArgument& lengths, const std::vector<double>& shares,
                     const std::vector<std::int64_t>& max_rows_per_rank, CallSite site) {
  const py::gil_scoped_release no_gil;
  return {num_samples,
          group,
          {global_batch_size, shuffle, seed, drop_last, min_rows_per_rank, weights, lengths, shares,
           max_rows_per_rank},
          std::move(site)};
}

}  // namespace

void bind_training(py::module_& module) {
  module.attr("WRAPPERS") = kWrappers;
  bind_class<DataParallel>(module, "DataParallel")
      .def(py::init(&wrap_model))
      .def("run_pass", run_pass, WithoutGil())
      .def("clip_grad_norm", &DataParallel::clip_grad_norm, WithoutGil())
      .def("loss_scale", &DataParallel::loss_scale)
      .def("verify_replicas",
           py::overload_cast<const Group&, CallSite>(&DataParallel::verify_replicas, py::const_),
           WithoutGil())
      .def("unused_parameters", [](const DataParallel& parallel) {
        std::vector<std::pair<std::string, std::vector<int>>> unused;
        for (auto& [name, ranks] : parallel.unused_parameters())
          unused.emplace_back(std::move(name), std::move(ranks));
        return unused;
      });

  bind_class<Sampler::Epoch>(module, "Epoch")
      .def("size", &Sampler::Epoch::size)
      .def("at", &Sampler::Epoch::operator[], WithoutGil());
  bind_class<Sampler>(module, "Sampler")
      .def(py::init(&make_sampler))
      .def("num_batches", &Sampler::num_batches)
      .def("balance", &Sampler::balance, WithoutGil())
      .def("rows_per_rank", &Sampler::rows_per_rank, WithoutGil())
      .def("epoch", &Sampler::epoch);
}

}  // namespace lockstep::python
