#include <ATen/ops/cat.h>
#include <c10/core/AutogradState.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <lockstep/differentiable.h>
#include <lockstep/filler.h>

#include "comm/src/collectives/differentiable_calls.h"

namespace lockstep::differentiable {
namespace {

using namespace detail;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a forward call leaves for its backward.
struct SavedCall final : torch::CustomClassHolder {
  std::shared_ptr<GroupImpl> group;
  DifferentiableCall step{};
  CallSite site;
  variable_list results;
  /// Tells the queue that backward has yet to communicate.
  std::shared_ptr<void> token;
};

/// Puts results that exist already into the graph.
struct Collective : torch::autograd::Function<Collective> {
  static variable_list forward(AutogradContext* context, const at::Tensor& /*input*/,
                               const c10::intrusive_ptr<SavedCall>& saved) {
    context->saved_data["call"] = c10::IValue::make_capsule(saved);
    return std::move(saved->results);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& saved = static_cast<SavedCall&>(*context->saved_data["call"].toCapsule());
    const bool builds_graph = at::GradMode::is_enabled();
    const at::NoGradGuard no_grad;
    // A graph that is kept will come here again.
    if (!torch::autograd::get_current_graph_task_keep_graph()) saved.token.reset();
    const auto send = [&](const at::Tensor& gradient) {
      return exchange(*saved.group, saved.step, saved.site, gradient,
                      builds_graph ? "a gradient of a gradient (create_graph) cannot pass a "
                                     "collective. Detach the result for that term."
                                   : "")
          .tensors.front();
    };
    if (saved.step.form != DifferentiableCall::all_gather_ragged)
      return {send(gradients.front()), {}};
    variable_list vectors;
    std::int64_t start = 0;
    for (const at::Tensor& part : gradients) {
      if (std::ssize(vectors) < saved.group->rank()) start += part.numel();
      vectors.push_back(part.reshape(-1));
    }
    const at::Tensor& own = gradients[saved.group->rank()];
    return {send(at::cat(vectors)).narrow(0, start, own.numel()).view(own.sizes()), {}};
  }
};

std::string problem_with(Reduce op) {
  if (is_filler()) {
    return "this rank's batch is a filler, which would count in the other ranks' losses. Give "
           "every rank a row of each batch, as with drop_last.";
  }
  if (op == Reduce::sum || op == Reduce::mean) return {};
  return fmt::format(
      "expected a sum or a mean, got {}. Reduce the result of the differentiable all_gather "
      "instead.",
      name_of(op));
}

variable_list run_in_graph(DifferentiableCall::Form form, const at::Tensor& tensor,
                           const Group& ranks, Reduce op, CallSite site) {
  GroupImpl& group = GroupAccess::state(ranks);
  DifferentiableCall step{.form = form};
  step.is_mean = op == Reduce::mean ? 1 : 0;
  step.number = group.differentiable_calls;
  auto [results, callers, needs_gradient] = exchange(group, step, site, tensor, problem_with(op));

  if (!at::GradMode::is_enabled()) {
    // Activation checkpointing may repeat a call without a graph at any point of backward.
    if (group.size() > 1) group.expected_calls().expect_any_number();
  } else if (needs_gradient) {
    // Or backward would make this call from one thread while the GPU's thread makes others.
    if (tensor.is_cpu() && !group.device().is_cpu())
      c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    const auto saved = c10::make_intrusive<SavedCall>();
    saved->group = group.share();
    saved->step = step;
    saved->step.is_backward = 1;
    saved->site = std::move(site);
    saved->results = std::move(results);
    if (group.size() > 1) saved->token = group.expected_calls().expect_one();
    // This rank's loss has a gradient for the others' tensors, even if its own is a constant.
    results = Collective::apply(
        tensor.requires_grad() ? tensor : tensor.detach().clone().requires_grad_(), saved);
  }
  if (op == Reduce::mean) results.front() = results.front().div(callers);
  return results;
}

}  // namespace

at::Tensor all_gather(const at::Tensor& tensor, const Group& group, CallSite site) {
  return run_in_graph(DifferentiableCall::all_gather, tensor, group, Reduce::sum, std::move(site))
      .front();
}

std::vector<at::Tensor> all_gather_ragged(const at::Tensor& tensor, const Group& group,
                                          CallSite site) {
  return run_in_graph(DifferentiableCall::all_gather_ragged, tensor, group, Reduce::sum,
                      std::move(site));
}

at::Tensor all_reduce(const at::Tensor& tensor, const Group& group, Reduce op, CallSite site) {
  return run_in_graph(DifferentiableCall::all_reduce, tensor, group, op, std::move(site)).front();
}

at::Tensor reduce_scatter(const at::Tensor& parts, const Group& group, Reduce op, CallSite site) {
  return run_in_graph(DifferentiableCall::reduce_scatter, parts, group, op, std::move(site))
      .front();
}

}  // namespace lockstep::differentiable
