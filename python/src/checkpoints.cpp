#include <deque>
#include <ranges>

#include <torch/optim/schedulers/lr_scheduler.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/optimizer/algorithm.h"

namespace lockstep::python {
namespace {

using detail::Run;

/// A Python scheduler's count of steps, in the form in which the core saves a scheduler.
class StepCount final : public torch::optim::LRScheduler {
 public:
  explicit StepCount(torch::optim::Optimizer& unused) : LRScheduler(unused) {}
  using LRScheduler::step_count_;

 private:
  std::vector<double> get_lrs() override { return {}; }
};

class PythonRun {
 public:
  /// Each object has a function that gives its state, and a function that takes it.
  using Objects = std::map<std::string, std::pair<py::object, py::object>>;

  /// Python keeps alive what the pointers refer to.
  PythonRun(std::filesystem::path folder, py::handle model, const Group& group,
            std::size_t schedulers, const Objects& objects, CheckpointOptions options,
            CallSite site) {
    while (counts_.size() < schedulers)
      options.schedulers.push_back(&counts_.emplace_back(unused_));
    for (const auto& [name, functions] : objects) {
      FromPython object{callback<StateDict>(functions.first),
                        callback<void, const StateDict&>(functions.second)};
      options.objects.emplace(name, &objects_.emplace_back(std::move(object)));
    }
    detail::ModelView view = view_model(model, Transient::left_out);
    const py::gil_scoped_release no_gil;
    run_.emplace(std::move(folder), std::move(view), group, options, std::move(site));
  }

  std::optional<std::filesystem::path> save(const Progress& progress,
                                            const std::vector<unsigned>& steps, bool in_background,
                                            CallSite site) {
    for (std::size_t i = 0; i < counts_.size(); ++i) counts_[i].step_count_ = steps.at(i);
    if (!in_background) return run_.value().save(progress, {"Checkpoints::save", std::move(site)});
    run_.value().save_async(progress, {"Checkpoints::save_async", std::move(site)});
    return std::nullopt;
  }

  std::optional<std::pair<Progress, std::vector<unsigned>>> resume(bool best, CallSite site) {
    std::optional<Progress> progress = run_.value().resume(
        best ? Run::Which::best : Run::Which::newest,
        {best ? "Checkpoints::resume_best" : "Checkpoints::resume", std::move(site)});
    if (!progress) return std::nullopt;
    const auto steps = std::views::transform(counts_, &StepCount::step_count_);
    return std::pair(std::move(*progress), std::vector(steps.begin(), steps.end()));
  }

  std::optional<std::filesystem::path> wait() { return run_.value().wait(); }
  void close() { run_.reset(); }

 private:
  struct FromPython {
    std::function<StateDict()> state_dict;
    std::function<void(const StateDict&)> load_state_dict;
  };

  detail::ExternalOptimizer unused_{*detail::Algorithm::named("SGD")};
  std::deque<StepCount> counts_;
  std::deque<FromPython> objects_;
  std::optional<Run> run_;
};

}  // namespace

void bind_checkpoints(py::module_& module) {
  bind_class<PythonRun>(module, "Checkpoints")
      .def(py::init<std::filesystem::path, py::handle, const Group&, std::size_t,
                    const PythonRun::Objects&, CheckpointOptions, CallSite>())
      .def("save", &PythonRun::save, WithoutGil())
      .def("resume", &PythonRun::resume, WithoutGil())
      .def("wait", &PythonRun::wait, WithoutGil())
      .def("close", &PythonRun::close, WithoutGil());
}

}  // namespace lockstep::python
