#include "sharding/src/model/model_view.h"

#include <unordered_set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "sharding/src/offload/frozen_storage.h"

namespace lockstep::detail {
namespace {

std::string describe_parameter(const NamedTensor& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  std::string text =
      fmt::format("the {}parameter '{}' of {}", tensor.requires_grad() ? "" : "frozen ",
                  parameter.name, describe_tensor(tensor));
  // Gradients are summed in memory order, which therefore has to be the same too.
  if (tensor.layout() == at::kStrided && !tensor.is_contiguous()) {
    text += fmt::format(" with strides [{}]", fmt::join(tensor.strides(), ", "));
  }
  return text;
}

std::string_view move_to_device() {
  return spelled("model->to(world.device())", "model.to(world.device)");
}

void check_parameter(CollectiveCall& call, const NamedTensor& parameter, const NamedTensor& first) {
  const auto& [name, tensor] = parameter;
  if (tensor.device() != first.tensor.device()) {
    call.set_error(fmt::format(
        "expected the model on one device, got '{}' on {} and '{}' on {}. Call {}.", first.name,
        first.tensor.device().str(), name, tensor.device().str(), move_to_device()));
  } else if (tensor.layout() != at::kStrided) {
    call.set_error(
        fmt::format("expected dense parameters, got the sparse '{}'. Make it dense.", name));
  } else if (!tensor.is_leaf()) {
    call.set_error(
        fmt::format("expected leaf tensors, got '{}', which is computed from others. Move "
                    "or convert it before requires_grad_().",
                    name));
  }
}

using SeenTensors = std::unordered_set<const c10::TensorImpl*>;

void add_once(ModelView& model, std::vector<NamedTensor>& list, NamedTensor each,
              SeenTensors& seen) {
  if (!each.tensor.defined()) return;
  (seen.insert(each.tensor.unsafeGetTensorImpl()).second ? list : model.aliases)
      .push_back(std::move(each));
}

}  // namespace

ModelView ModelView::of(const ModuleView::Ptr& model) {
  ModelView view;
  SeenTensors seen;
  walk(model, [&](const std::string& path, const ModuleView::Ptr& module) {
    for (const auto& [name, tensor] : module->parameters())
      add_once(view, view.parameters, {join_path(path, name), tensor}, seen);
    for (const auto& [name, tensor] : module->buffers())
      add_once(view, view.buffers, {join_path(path, name), tensor}, seen);
  });
  view.source = model->weak();
  return view;
}

ModelView ModelView::of(const std::vector<at::Tensor>& parameters) {
  ModelView view;
  SeenTensors seen;
  for (std::size_t i = 0; i < parameters.size(); ++i)
    add_once(view, view.parameters, {std::to_string(i), parameters[i]}, seen);
  return view;
}

std::string quote_names(std::span<const NamedTensor> tensors) {
  std::vector<std::string> names(tensors.size());
  std::ranges::transform(tensors, names.begin(), &NamedTensor::name);
  return quote_names(names);
}

void ModelView::refresh() {
  if (const ModuleView::Ptr model = source ? source() : nullptr) *this = of(model);
}

std::string ModelView::refresh_buffers() {
  const ModuleView::Ptr module = source ? source() : nullptr;
  if (!module) return {};
  ModelView model = of(module);
  buffers = std::move(model.buffers);
  const std::vector<NamedTensor>& now = model.parameters;
  const auto added = std::ranges::mismatch(now, parameters, &at::Tensor::is_same,
                                           &NamedTensor::tensor, &NamedTensor::tensor)
                         .in1;
  return added == now.end() ? "" : added->name;
}

std::vector<NamedTensor> ModelView::tensors() const {
  std::vector<NamedTensor> all = parameters;
  all.insert(all.end(), buffers.begin(), buffers.end());
  return all;
}

std::vector<NamedTensor> ModelView::state() const {
  std::vector<NamedTensor> all = tensors();
  all.insert(all.end(), aliases.begin(), aliases.end());
  return all;
}

at::Device ModelView::device() const {
  return parameters.empty() ? at::kCPU : parameters.front().tensor.device();
}

void ModelView::require_same_structure(CheckedGroup& group, CollectiveCall call) const {
  std::vector<std::string> config_lines;
  for (const NamedTensor& parameter : parameters) {
    check_parameter(call, parameter, parameters.front());
    config_lines.push_back(describe_parameter(parameter));
  }
  for (const auto& [name, tensor] : buffers) {
    config_lines.push_back(fmt::format("the buffer '{}' of {}", name, describe_tensor(tensor)));
  }
  const at::Device own = group.device();
  if (!own.is_cpu() && !device().is_cpu() && device() != own) {
    call.set_error(
        fmt::format("expected the model on this rank's device, {}, got '{}' on {}. Call {}.",
                    own.str(), parameters.front().name, device().str(), move_to_device()));
  }
  require_same(group, std::move(call), config_lines,
               "Build, freeze and convert the model alike on every rank.");
}

void ModelView::broadcast(CheckedGroup& group, const CollectiveCall& call) const {
  for (const auto& [name, tensor] : tensors()) {
    if (is_offloaded(tensor)) continue;
    detail::broadcast(
        group, {.operation = call.operation, .site = labelled(call.site, name), .root = 0}, tensor);
  }
}

}  // namespace lockstep::detail
