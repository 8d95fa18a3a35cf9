#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "sharding/src/loss/split_step.h"

namespace lockstep::python {

void bind_split_loss(py::module_& module) {
  using detail::CheckedGroup;
  using detail::LossPart;
  using detail::LossReader;
  using detail::LossTally;
  using detail::SplitStep;

  py::class_<detail::TermValues>(module, "TermValues")
      .def(py::init())
      .def("stop", &detail::TermValues::stop);
  py::class_<LossPart>(module, "LossPart")
      .def_property_readonly("terms", [](const LossPart& part) { return part.form.terms; })
      .def_property_readonly("is_unread",
                             [](const LossPart& part) { return part.form.is_unread != 0; });
  py::class_<LossReader>(module, "LossReader")
      .def(py::init([](py::handle model) {
        return LossReader(view_model(model, Transient::included).parameters);
      }))
      .def(
          "read",
          [](LossReader& reader, const at::Tensor& loss, const at::Tensor& count,
             std::vector<double> known_counts, std::optional<const detail::TermValues*> values) {
            return reader.read(loss, count, std::move(known_counts), values.value_or(nullptr));
          },
          WithoutGil())
      .def_static("take_whole", &LossReader::take_whole)
      .def_property_readonly("problem", &LossReader::problem);
  py::class_<LossTally>(module, "LossTally")
      .def(py::init())
      .def("add", &LossTally::add)
      .def(
          "compute",
          [](const LossTally& tally, const Group& group, at::Device device, CallSite site) {
            const auto [loss, is_read] =
                tally.compute(CheckedGroup::of(group),
                              {.operation = "evaluate", .site = std::move(site)}, device);
            return std::pair(loss, is_read);
          },
          WithoutGil());
  bind_class<SplitStep>(module, "SplitStep")
      .def(py::init([](const Group& group, const LossPart& first, CallSite site) {
        const py::gil_scoped_release no_gil;
        return SplitStep(CheckedGroup::of(group),
                         {.operation = "training_step", .site = std::move(site)}, first);
      }))
      .def_property_readonly("needs_counts", &SplitStep::needs_counts)
      .def_property_readonly("is_constant", &SplitStep::is_constant)
      .def("count", &SplitStep::count)
      .def("plan", &SplitStep::plan, WithoutGil())
      .def("scale", &SplitStep::scale, WithoutGil())
      .def(
          "finish",
          [](SplitStep& step, const std::vector<at::Tensor>& gradients) {
            const auto [loss, is_read] = step.finish(gradients);
            return std::pair(loss, is_read);
          },
          WithoutGil());
}

}  // namespace lockstep::python
