#pragma once

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/jit/api/module.h>

// Linear, BatchNorm1d, Dropout(0.5) and Linear in TorchScript. tests/interop has the same checks on
// real traces.

namespace lockstep::testing {

/// The two modes are code: "True" or "False" as in a trace, or "self.training" as in a script.
inline torch::jit::Module make_script(at::Device place, std::string_view norm_mode,
                                      std::string_view dropout_mode) {
  const auto layer = [](const std::string& type) {
    torch::jit::Module module("__torch__.torch.nn.modules." + type);
    module.register_attribute("training", c10::BoolType::get(), true);
    return module;
  };
  const auto values = [&](at::IntArrayRef shape) {
    return at::arange(c10::multiply_integers(shape), at::kDouble).sin().view(shape).to(place);
  };
  torch::jit::Module norm = layer("batchnorm.BatchNorm1d");
  norm.register_buffer("running_mean", values({4}));
  norm.register_buffer("running_var", values({4}) + 2);
  norm.register_buffer("num_batches_tracked", at::zeros({}, at::device(place).dtype(at::kLong)));
  norm.define(fmt::format(
      "def forward(self, x):\n  return torch.batch_norm(x, None, None, self.running_mean, "
      "self.running_var, {}, 0.1, 1e-5, True)\n",
      norm_mode));
  torch::jit::Module dropout = layer("dropout.Dropout");
  dropout.define(
      fmt::format("def forward(self, x):\n  return torch.dropout(x, 0.5, {})\n", dropout_mode));

  torch::jit::Module model = layer("container.Sequential");
  model.register_parameter("first", values({3, 4}).requires_grad_(), /*is_buffer=*/false);
  model.register_module("norm", norm);
  model.register_module("dropout", dropout);
  model.register_parameter("last", values({4, 2}).requires_grad_(), /*is_buffer=*/false);
  model.define(
      "def forward(self, x):\n"
      "  return self.dropout.forward(self.norm.forward(x.mm(self.first))).mm(self.last)\n");
  return model;
}

inline at::Tensor run_script(torch::jit::Module& model, const at::Tensor& rows) {
  const at::Tensor inputs =
      at::outer(rows.to(at::kDouble) + 1, at::arange(1, 4, at::kDouble)).cos();
  return model.forward({inputs.to(model.attr("first").toTensor().device())}).toTensor();
}

}  // namespace lockstep::testing
