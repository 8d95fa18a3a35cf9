#include <deque>

#include <torch/optim/schedulers/lr_scheduler.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "python/src/optimizers.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/checkpoint/schedulers.h"
#include "sharding/src/weights/weights.h"

namespace lockstep::python {
namespace {

using detail::Run;

/// A Python scheduler's count of steps, in the form in which the core saves a scheduler.
class StepCount final : public torch::optim::LRScheduler {
 public:
  explicit StepCount(torch::optim::Optimizer& unused) : LRScheduler(unused) {}

 private:
  std::vector<double> get_lrs() override { return {}; }
};

class PythonRun {
 public:
  /// Each has a function that gives its state, and one that takes it.
  using Objects = std::map<std::string, std::pair<py::object, py::object>>;
  using Position = std::tuple<std::int64_t, std::int64_t, std::int64_t, StateDict>;

  /// Python keeps alive what the pointers refer to.
  PythonRun(std::filesystem::path folder, py::handle model, const Group& group,
            const std::vector<OptimizerHandle*>& optimizers, std::size_t schedulers,
            std::vector<DataParallel*> loss_scales, const Sampler* sampler, std::int64_t keep,
            const std::optional<std::pair<std::string, bool>>& keep_best, const Objects& objects,
            bool trainable_only, CallSite site) {
    CheckpointOptions options{.loss_scales = std::move(loss_scales),
                              .sampler = sampler,
                              .keep = keep,
                              .trainable_only = trainable_only};
    for (const OptimizerHandle* handle : optimizers)
      options.optimizers.push_back(handle->optimizer.get());
    while (counts_.size() < schedulers)
      options.schedulers.push_back(&counts_.emplace_back(unused_));
    if (keep_best) options.keep_best = {keep_best->first, keep_best->second};
    for (const auto& [name, functions] : objects) {
      FromPython object{callback<StateDict>(functions.first),
                        callback<void, const StateDict&>(functions.second)};
      options.objects.emplace(name, &objects_.emplace_back(std::move(object)));
    }
    detail::ModelView view = view_model(model, Transient::left_out);
    const py::gil_scoped_release no_gil;
    run_.emplace(std::move(folder), std::move(view), group, options, std::move(site));
  }

  std::optional<std::filesystem::path> save(Position position, const std::vector<unsigned>& steps,
                                            bool in_background, CallSite site) {
    for (std::size_t i = 0; i < counts_.size(); ++i)
      detail::step_count_of(counts_[i]) = steps.at(i);
    const auto progress = std::make_from_tuple<Progress>(std::move(position));
    if (!in_background) return run_.value().save(progress, {"Checkpoints::save", std::move(site)});
    run_.value().save_async(progress, {"Checkpoints::save_async", std::move(site)});
    return std::nullopt;
  }

  std::optional<std::pair<Position, std::vector<unsigned>>> resume(bool best, CallSite site) {
    std::optional<Progress> progress = run_.value().resume(
        best ? Run::Which::best : Run::Which::newest,
        {best ? "Checkpoints::resume_best" : "Checkpoints::resume", std::move(site)});
    if (!progress) return std::nullopt;
    std::vector<unsigned> steps;
    steps.reserve(counts_.size());
    for (StepCount& count : counts_) steps.push_back(detail::step_count_of(count));
    return std::pair(
        Position{progress->step, progress->epoch, progress->batch, std::move(progress->values)},
        steps);
  }

  std::optional<std::filesystem::path> wait() { return run_.value().wait(); }
  void close() { run_.reset(); }

 private:
  struct FromPython {
    std::function<StateDict()> state_dict;
    std::function<void(const StateDict&)> load_state_dict;
  };

  detail::ForeignOptimizer unused_{*detail::Algorithm::named("SGD")};
  std::deque<StepCount> counts_;
  std::deque<FromPython> objects_;
  std::optional<Run> run_;
};

void load_into(const std::filesystem::path& path, py::handle model, const Group& group,
               std::vector<std::string> ignore, std::map<std::string, std::string> rename,
               std::string adapter, CallSite site) {
  const detail::ModelView view = view_model(model, Transient::left_out);
  const py::gil_scoped_release no_gil;
  detail::load_weights(path, view, group,
                       {std::move(ignore), std::move(rename), std::move(adapter)}, std::move(site));
}

void save_from(const std::filesystem::path& path, py::handle model, const Group& group,
               std::string prefix, const std::optional<std::filesystem::path>& config,
               bool adapter_only, std::optional<double> lora_alpha, std::string adapter,
               CallSite site) {
  const detail::ModelView view = view_model(model, Transient::left_out);
  const py::gil_scoped_release no_gil;
  detail::save_weights(
      path, view, group,
      {std::move(prefix), config.value_or(""), adapter_only, lora_alpha, std::move(adapter)},
      std::move(site));
}

}  // namespace

void bind_checkpoints(py::module_& module) {
  bind_class<PythonRun>(module, "Checkpoints")
      .def(
          py::init<std::filesystem::path, py::handle, const Group&,
                   const std::vector<OptimizerHandle*>&, std::size_t, std::vector<DataParallel*>,
                   const Sampler*, std::int64_t, const std::optional<std::pair<std::string, bool>>&,
                   const PythonRun::Objects&, bool, CallSite>())
      .def("save", &PythonRun::save, WithoutGil())
      .def("resume", &PythonRun::resume, WithoutGil())
      .def("wait", &PythonRun::wait, WithoutGil())
      .def("close", &PythonRun::close, WithoutGil());
  module.def("load_weights", load_into);
  module.def("save_weights", save_from);
}

}  // namespace lockstep::python
