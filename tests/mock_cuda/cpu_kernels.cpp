#include "tests/mock_cuda/cpu_kernels.h"

#include <map>

#include <ATen/ops/empty.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/zeros_like.h>

namespace mock {
namespace {

using c10::IValue;

/// The arguments of a batch-norm operator, as doubles that broadcast against its input.
class NormArguments {
 public:
  explicit NormArguments(const Stack& values) : values_(values), input_(values[0].toTensor()) {}

  [[nodiscard]] at::Tensor tensor(int i) const { return values_[i].toTensor().to(at::kDouble); }
  [[nodiscard]] double number(int i) const { return values_[i].toDouble(); }
  [[nodiscard]] bool has(int i) const {
    return values_[i].isTensor() && values_[i].toTensor().defined();
  }
  [[nodiscard]] at::Tensor channels(int i) const {
    at::DimVector shape(input_.dim(), 1);
    shape[1] = -1;
    return tensor(i).view(shape);
  }
  /// All but the channels.
  [[nodiscard]] at::DimVector dims() const {
    at::DimVector dims{0};
    for (std::int64_t dim = 2; dim < input_.dim(); ++dim) dims.push_back(dim);
    return dims;
  }
  void blend(int i, const at::Tensor& value, double momentum) const {
    if (has(i)) values_[i].toTensor().copy_(tensor(i).lerp(value, momentum));
  }

 private:
  const Stack& values_;
  at::Tensor input_;
};

Stack batch_norm_stats(const NormArguments& in) {
  const auto [variance, mean] = at::var_mean(in.tensor(0), in.dims(), /*unbiased=*/false);
  return {mean, variance.add(in.number(1)).rsqrt()};
}

/// The CPU has it too, but answers in half precision where CUDA answers in float.
Stack batch_norm_update_stats(const NormArguments& in) {
  const auto [variance, mean] = at::var_mean(in.tensor(0), in.dims(), /*unbiased=*/false);
  in.blend(1, mean, in.number(3));
  if (in.has(2)) in.blend(2, in.tensor(0).var(in.dims(), /*unbiased=*/true), in.number(3));
  return {mean, variance};
}

/// Row by row, as the GPU goes, so that a first row with a count of zero gives NaN here too.
Stack batch_norm_gather_stats_with_counts(const NormArguments& in) {
  const double eps = in.number(6);
  const at::Tensor means = in.tensor(1);
  const at::Tensor variances = in.tensor(2).pow(-2).sub(eps);
  const at::Tensor counts = in.tensor(7);
  const at::Tensor mean = at::zeros_like(means[0]);
  const at::Tensor squares = at::zeros_like(mean);
  double total = 0;
  for (std::int64_t row = 0; row < means.size(0); ++row) {
    const auto count = counts[row].item<double>();
    const at::Tensor step = means[row].sub(mean);
    const double share = count / (total + count);
    squares.add_(variances[row].mul(count)).add_(step.square().mul(total * share));
    mean.add_(step.mul(share));
    total += count;
  }
  in.blend(3, mean, in.number(5));
  in.blend(4, squares.div(total - 1), in.number(5));
  return {mean, squares.div(total).add(eps).rsqrt()};
}

Stack batch_norm_elemt(const NormArguments& in) {
  const at::Tensor output = in.tensor(0).sub(in.channels(3)).mul(in.channels(4));
  if (in.has(1)) output.mul_(in.channels(1));
  if (in.has(2)) output.add_(in.channels(2));
  return {output};
}

Stack batch_norm_backward_reduce(const NormArguments& in) {
  const at::Tensor sum_dy = in.tensor(0).sum(in.dims());
  const at::Tensor sum_dy_xmu = in.tensor(1).sub(in.channels(2)).mul(in.tensor(0)).sum(in.dims());
  return {sum_dy, sum_dy_xmu, sum_dy_xmu.mul(in.tensor(3)), sum_dy};
}

Stack batch_norm_backward_elemt(const NormArguments& in) {
  const at::Tensor count = in.tensor(7).sum();
  const at::Tensor slope = in.channels(6).div(count).mul(in.channels(3).square());
  const at::Tensor gradient = in.tensor(0)
                                  .sub(in.channels(5).div(count))
                                  .sub(in.tensor(1).sub(in.channels(2)).mul(slope))
                                  .mul(in.channels(3));
  return {in.has(4) ? gradient.mul(in.channels(4)) : gradient};
}

const auto& norm_kernels = *new std::map<std::string, Stack (*)(const NormArguments&)>{
    {"aten::batch_norm_stats", batch_norm_stats},
    {"aten::batch_norm_update_stats", batch_norm_update_stats},
    {"aten::batch_norm_gather_stats_with_counts", batch_norm_gather_stats_with_counts},
    {"aten::batch_norm_elemt", batch_norm_elemt},
    {"aten::batch_norm_backward_reduce", batch_norm_backward_reduce},
    {"aten::batch_norm_backward_elemt", batch_norm_backward_elemt}};

Stack native_dropout(const Stack& arguments, const at::Generator& generator) {
  const at::Tensor& input = arguments[0].toTensor();
  const double kept = 1 - arguments[1].toDouble();
  const at::Tensor mask = at::empty(input.sizes(), at::kBool).bernoulli_(kept, generator);
  return {input.mul(mask).div_(kept), mask};
}

/// CUDA's kernels mix half and single precision more freely than the CPU's.
Stack compute_in_float(const c10::OperatorHandle& op, const Stack& arguments) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  Stack wide;
  for (const IValue& argument : arguments) {
    const std::string& name = declared[wide.size()].name();
    if (name == "half_to_float") {
      wide.emplace_back(false);
    } else if (name == "input_dtype") {
      wide.emplace_back(at::kFloat);
    } else {
      wide.push_back(map_tensors(argument, [](const at::Tensor& tensor) {
        return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
      }));
    }
  }
  Stack results = wide;
  op.callBoxed(results);
  for (std::size_t i = 0; i < wide.size(); ++i) {
    if (is_written(declared[i]) && wide[i].isTensor() && wide[i].toTensor().defined())
      arguments[i].toTensor().copy_(wide[i].toTensor());
  }
  return results;
}

}  // namespace

IValue map_tensors(const IValue& value,
                   const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_written(const c10::Argument& argument) {
  // Batch norm's schemas do not declare that they update the running statistics.
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

bool can_compute(const c10::OperatorHandle& op) {
  return op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) ||
         norm_kernels.contains(op.schema().name());
}

Stack compute(const c10::OperatorHandle& op, const Stack& arguments,
              const at::Generator& generator) {
  const std::string& name = op.schema().name();
  if (name == "aten::native_dropout") return native_dropout(arguments, generator);
  // The CPU's needs a buffer from the forward pass, which CUDA's leaves empty.
  if (name == "aten::log_sigmoid_backward")
    return {arguments[0].toTensor().mul(arguments[1].toTensor().neg().sigmoid())};
  if (norm_kernels.contains(name)) return norm_kernels.at(name)(NormArguments(arguments));
  try {
    Stack results = arguments;
    op.callBoxed(results);
    return results;
  } catch (const c10::Error&) {
    return compute_in_float(op, arguments);
  }
}

}  // namespace mock
