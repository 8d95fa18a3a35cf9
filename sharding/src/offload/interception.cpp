// Every operator on an offloaded weight comes here first. See Note [Offloaded weights].

#include <algorithm>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/library.h>

#include "comm/internal/errors.h"
#include "sharding/src/offload/frozen_storage.h"

namespace lockstep::detail {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

/// Autocast's copy of a weight. Autograd would keep that copy until backward, and so fill the GPU
/// with the whole model. This storage makes the copy again for each operator that reads it.
class CastStorage final : public FrozenStorage {
 public:
  static at::Tensor cast(const at::Tensor& weight, at::ScalarType dtype) {
    const OutOfSight unseen;
    const at::Tensor layout =
        at::empty_strided(weight.sizes(), weight.strides(), at::device(at::kMeta).dtype(dtype));
    return tensor_on(c10::make_intrusive<CastStorage>(weight, layout), layout);
  }

  CastStorage(const at::Tensor& weight, const at::Tensor& layout)
      : FrozenStorage(of(weight)->name(), {}, static_cast<std::int64_t>(layout.nbytes()),
                      weight.device()),
        weight_(weight),
        dtype_(layout.scalar_type()) {}

 private:
  void* fetch(std::int64_t tokens) override {
    const OutOfSight unseen;
    copy_ = at::empty_strided(weight_.sizes(), weight_.strides(), weight_.options().dtype(dtype_));
    FrozenStorage& source = *of(weight_);
    source.hold(tokens);
    const auto release = c10::make_scope_exit([&] { source.release(); });
    return copy_.copy_(weight_).data_ptr();
  }
  void put_back() override { copy_.reset(); }

  at::Tensor weight_;
  at::ScalarType dtype_;
  at::Tensor copy_;
};

/// Whether this thread is within an operator whose arguments autocast converts.
thread_local bool is_autocasting = false;

bool is_autocasts_copy(const c10::FunctionSchema& schema, Arguments arguments) {
  if (!is_autocasting || schema.name() != "aten::_to_copy") return false;
  const at::Tensor& weight = arguments[0].toTensor();
  const c10::IValue& device = arguments[3];
  return is_offloaded(weight) && weight.is_non_overlapping_and_dense() && !arguments[1].isNone() &&
         (device.isNone() || device.toDevice() == weight.device()) && arguments.back().isNone();
}

/// As when a `state_dict` of the same model is loaded.
bool is_copy_of_same_values(const c10::FunctionSchema& schema, Arguments arguments) {
  return schema.name() == "aten::copy_" && is_offloaded(arguments[0].toTensor()) &&
         has_values(arguments[0].toTensor(), arguments[1].toTensor());
}

/// Whether the operator leaves all reading and writing to other operators, or makes only a view.
bool leaves_memory_alone(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  const c10::FunctionSchema& schema = op.schema();
  if (op.hasKernelForDispatchKey(CompositeImplicitAutograd))
    return !op.hasKernelForDispatchKey(CPU) && !op.hasKernelForDispatchKey(CUDA);
  const c10::AliasInfo* const alias = schema.arguments().front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || op.hasTag(at::Tag::inplace_view) ||
         schema.name() == "aten::record_stream";
}

/// The rows that a matrix product multiplies by the weight; 0 for any other operator.
std::int64_t tokens_in(const c10::FunctionSchema& schema, Arguments arguments) {
  if (schema.name() != "aten::mm" && schema.name() != "aten::addmm") return 0;
  const at::Tensor& rows = arguments[schema.name() == "aten::mm" ? 0 : 1].toTensor();
  return FrozenStorage::of(rows) == nullptr && rows.dim() == 2 ? rows.size(0) : 0;
}

using Storages = c10::SmallVector<c10::intrusive_ptr<FrozenStorage>, 4>;

/// Largest first, since a small weight in the window could leave no room for a large one.
Storages storages_read_by(const c10::FunctionSchema& schema, Arguments arguments) {
  Storages storages;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* const alias = schema.arguments()[i].alias_info();
    for (const c10::IValue& item :
         arguments[i].isList() ? arguments[i].toListRef() : arguments.slice(i, 1)) {
      FrozenStorage* const storage = item.isTensor() ? FrozenStorage::of(item.toTensor()) : nullptr;
      if (storage == nullptr) continue;
      if (alias != nullptr && alias->isWrite()) {
        throw_locally(
            "offload",
            fmt::format("expected '{}' to stay as it is, since the ranks share one copy of it, got "
                        "a write by "
                        "{}. Make the change before offload, or name the weight in its `exclude`.",
                        storage->name(), schema.name()));
      }
      storages.push_back(c10::intrusive_ptr<FrozenStorage>::reclaim_copy(storage));
    }
  }
  std::ranges::sort(storages, std::greater(), [](const auto& each) { return each->nbytes(); });
  return storages;
}

void require_frozen(Arguments arguments) {
  for (const c10::IValue& item : arguments) {
    if (!item.isTensor() || !is_offloaded(item.toTensor()) || !item.toTensor().requires_grad())
      continue;
    throw_locally(
        "offload",
        fmt::format(
            "expected '{}' to stay frozen, since the ranks share one copy of it, got it trainable. "
            "Unfreeze it before offload, or name it in offload's `exclude`.",
            FrozenStorage::of(item.toTensor())->name()));
  }
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = torch::jit::last(*stack, schema.arguments().size());
  const auto answer = [&](at::Tensor result) {
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(result));
  };
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFrozenKey),
                       stack);
  };
  if (c10::GradMode::is_enabled() && !schema.returns().empty() && schema.name() != "aten::detach" &&
      schema.returns().front().type()->kind() == c10::TensorType::Kind) {
    require_frozen(arguments);
  }
  if (keys.has_any(c10::autocast_dispatch_keyset)) {
    // Autocast calls the operator again, with the converted arguments.
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(is_autocasting, true)] { is_autocasting = outer; });
    return run();
  }
  if (leaves_memory_alone(op)) return run();
  if (is_autocasts_copy(schema, arguments))
    return answer(CastStorage::cast(arguments[0].toTensor(), arguments[1].toScalarType()));
  if (is_copy_of_same_values(schema, arguments)) return answer(arguments[0].toTensor());

  const Storages storages = storages_read_by(schema, arguments);
  const std::int64_t tokens = tokens_in(schema, arguments);
  std::size_t held = 0;
  const auto release = c10::make_scope_exit([&] {
    while (held > 0) storages[--held]->release();
  });
  for (; held < storages.size(); ++held) storages[held]->hold(tokens);
  run();
}

}  // namespace

void intercept_operators() {
  [[maybe_unused]] static const torch::Library& registered =
      (new torch::Library(torch::Library::IMPL, "_", kFrozenKey, __FILE__, __LINE__))
          ->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace lockstep::detail
