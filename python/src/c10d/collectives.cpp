#include "python/src/c10d/collectives.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

namespace lockstep::python {
namespace {

using c10d::ReduceOp;

/// The same memory under another version counter.
at::Tensor unversioned(const at::Tensor& tensor) {
  return tensor.variable_data();
}

void copy_values(const at::Tensor& to, const at::Tensor& from) {
  if (!to.is_same(from)) to.copy_(from.reshape(to.sizes()));
}

bool is_like(const at::Tensor& tensor, const at::Tensor& other) {
  return tensor.numel() == other.numel() && tensor.dtype() == other.dtype();
}

std::vector<std::int64_t> counts_of(const Tensors& tensors) {
  std::vector<std::int64_t> counts(tensors.size());
  std::ranges::transform(tensors, counts.begin(), &at::Tensor::numel);
  return counts;
}

bool are_uneven(const Tensors& tensors) {
  return std::ranges::adjacent_find(tensors, std::not_equal_to(), &at::Tensor::numel) !=
         tensors.end();
}

/// Unset where the core has none.
std::optional<Reduce> reduction_for(const ReduceOp& op, const at::Tensor& tensor) {
  switch (op.op_) {
    case ReduceOp::SUM:
    case ReduceOp::PREMUL_SUM:
      return Reduce::sum;
    case ReduceOp::AVG:
      return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)
                 ? std::nullopt
                 : std::optional(Reduce::mean);
    case ReduceOp::PRODUCT:
      return Reduce::product;
    case ReduceOp::MIN:
      return Reduce::min;
    case ReduceOp::MAX:
      return Reduce::max;
    default:
      return std::nullopt;
  }
}

/// What is to be reduced: the tensor's own memory, unless it has a factor.
at::Tensor operand_of(const at::Tensor& tensor, const ReduceOp& op) {
  if (op.op_ != ReduceOp::PREMUL_SUM) return unversioned(tensor);
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return (factor.tensor_factor.defined() ? tensor * factor.tensor_factor.reshape({})
                                         : tensor * factor.double_factor)
      .to(tensor.dtype());
}

}  // namespace

Collectives::Call Collectives::call(std::string_view operation,
                                    std::optional<std::int64_t> root) const {
  Call call{.operation = operation, .site = site_, .is_users_data = true, .compares_counts = true};
  if (root) call.root = order_.in_core(*root);
  call.header.set(detail::CheckHeader::via_host, !may_use_gpu_link_);
  return call;
}

Collectives::Call Collectives::call_on(const at::Tensor& tensor, std::string_view operation,
                                       std::optional<std::int64_t> root) const {
  Call shaped = call(operation, root);
  shaped.header.set_shape(tensor.sizes());
  return shaped;
}

void Collectives::refuse(Call call, std::string problem) const {
  call.set_error(std::move(problem));
  group_.check(call);
  std::terminate();  // A check with an error throws.
}

void Collectives::require_count(std::size_t length, std::size_t count) const {
  if (length == count) return;
  refuse(call("a collective"),
         fmt::format("expected a list of {}, got one of {}. Correct it.", count, length));
}

void Collectives::require_parts(const Call& call, const Tensors& parts,
                                const at::Tensor& like) const {
  if (std::ssize(parts) != group_.size()) {
    refuse(call,
           fmt::format("expected a tensor for each of the {} ranks, got {}. Correct the list.",
                       group_.size(), parts.size()));
  }
  for (const at::Tensor& part : parts) {
    if (is_like(part, like)) continue;
    refuse(call, fmt::format("expected a list of tensors like {}, got {} in it. Allocate those.",
                             detail::describe_tensor(like), detail::describe_tensor(part)));
  }
}

Tensors Collectives::in_core_order(const Tensors& parts) const {
  Tensors ordered(parts.size());
  for (int rank = 0; rank < std::ssize(parts); ++rank)
    ordered[order_.in_core(rank)] = unversioned(parts[rank]);
  return ordered;
}

at::Tensor Collectives::as_parts(const Call& call, const at::Tensor& whole,
                                 const at::Tensor& like) const {
  if (whole.numel() != like.numel() * group_.size() || whole.dtype() != like.dtype()) {
    refuse(call, fmt::format("expected a tensor with {} parts of {}, got {}. Allocate that.",
                             group_.size(), detail::describe_tensor(like),
                             detail::describe_tensor(whole)));
  }
  at::DimVector shape{group_.size()};
  shape.append(like.sizes().begin(), like.sizes().end());
  const at::Tensor parts = whole.reshape(shape);
  return order_.is_ascending() ? parts : at::stack(in_core_order(parts.unbind()));
}

void Collectives::fill(const Call& call, const at::Tensor& whole, const at::Tensor& like,
                       const std::function<void(const at::Tensor&)>& produce) const {
  const at::Tensor parts = as_parts(call, unversioned(whole), like);
  produce(parts);
  if (parts.is_alias_of(whole)) return;
  const at::Tensor in_order = at::empty_like(parts);
  for (int rank = 0; rank < group_.size(); ++rank)
    in_order[rank].copy_(parts[order_.in_core(rank)]);
  copy_values(whole, in_order);
}

Tensors Collectives::split_rows(const Call& call, const at::Tensor& whole,
                                at::IntArrayRef rows) const {
  const std::int64_t total = whole.dim() > 0 ? whole.size(0) : -1;
  std::vector<std::int64_t> each = rows.vec();
  if (rows.empty()) each.assign(group_.size(), total / group_.size());
  if (std::ssize(each) != group_.size() || std::ranges::min(each) < 0 ||
      c10::sum_integers(each) != total) {
    refuse(call, fmt::format("expected {} split sizes that add up to the rows of {}, got [{}]. "
                             "Correct them.",
                             group_.size(), detail::describe_tensor(whole), fmt::join(each, ", ")));
  }
  return whole.split_with_sizes(each);
}

void Collectives::barrier(const std::shared_ptr<c10::Event>& queued) const {
  Call barrier = call("barrier");
  group_.enter(barrier);
  if (queued) group_.waiter().wait(detail::Waiter::For::data, [&] { return queued->query(); });
  group_.check(barrier);
}

void Collectives::monitored_barrier(bool names_all) const {
  Call barrier = call("monitored_barrier");
  try {
    group_.check(barrier);
  } catch (const CommunicationError& error) {
    std::vector<int> absent = group_.control().absent();
    if (absent.empty()) throw;
    for (int& rank : absent) rank = order_.in_c10d(rank);
    if (!names_all) absent.resize(1);
    // Programs tell these failures apart by Gloo's words.
    const std::string outcome =
        rank() == 0
            ? "timed out in monitoredBarrier"
            : "successfully reached monitoredBarrier, but received errors while waiting for "
              "send/recv from rank 0";
    throw CommunicationError(
        fmt::format("{}\nRank {} {}. Rank{} {} failed to pass monitoredBarrier.", error.what(),
                    rank(), outcome, absent.size() > 1 ? "s" : "", fmt::join(absent, ", ")),
        error.details());
  }
}

void Collectives::broadcast(const at::Tensor& tensor, std::int64_t root) const {
  detail::broadcast(group_, call_on(tensor, "broadcast", root), unversioned(tensor));
}

at::Tensor Collectives::emulate(Call call, const at::Tensor& input, const ReduceOp& op) const {
  if (op.op_ == ReduceOp::AVG) {
    const at::Tensor total = input.clone();
    call.site.label = "average";
    detail::all_reduce(group_, call.with_op(Reduce::sum), total);
    return total.div_(group_.size(), "trunc");
  }
  call.site.label = op.op_ == ReduceOp::BAND  ? "bitwise and"
                    : op.op_ == ReduceOp::BOR ? "bitwise or"
                                              : "bitwise xor";
  if (!c10::isIntegralType(input.scalar_type(), /*includeBool=*/true))
    refuse(call,
           fmt::format("expected integers, got {}. Convert them.", detail::describe_tensor(input)));
  call.root.reset();
  const Tensors parts = detail::gather(group_, std::move(call), input).parts.unbind();
  for (const at::Tensor& part : std::span(parts).subspan(1)) {
    op.op_ == ReduceOp::BAND  ? parts[0].bitwise_and_(part)
    : op.op_ == ReduceOp::BOR ? parts[0].bitwise_or_(part)
                              : parts[0].bitwise_xor_(part);
  }
  return parts[0];
}

void Collectives::all_reduce_sparse(const at::Tensor& tensor, const ReduceOp& op) const {
  const std::string name =
      fmt::format("all_reduce of a sparse {}", detail::describe_tensor(tensor));
  Call step = call(name);
  step.is_users_data = false;
  if (op.op_ != ReduceOp::SUM)
    refuse(step, "expected ReduceOp.SUM, got another reduction. Convert it with to_dense().");
  const at::Tensor own = tensor.coalesce();
  const at::Tensor indices = at::cat(detail::gather_ragged(group_, step, own._indices()), 1);
  const at::Tensor values = at::cat(detail::gather_ragged(group_, step, own._values()));
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());
}

void Collectives::all_reduce(const at::Tensor& tensor, const ReduceOp& op) const {
  if (tensor.is_sparse()) return all_reduce_sparse(tensor, op);
  const std::optional<Reduce> reduction = reduction_for(op, tensor);
  if (!reduction) return copy_values(tensor, emulate(call_on(tensor, "all_reduce"), tensor, op));
  const at::Tensor data = operand_of(tensor, op);
  detail::all_reduce(group_, call_on(tensor, "all_reduce").with_op(*reduction), data);
  if (!data.is_alias_of(tensor)) tensor.copy_(data);
}

void Collectives::reduce(const at::Tensor& tensor, const ReduceOp& op, std::int64_t root) const {
  const std::optional<Reduce> reduction = reduction_for(op, tensor);
  const at::Tensor data =
      reduction ? operand_of(tensor, op) : emulate(call_on(tensor, "reduce", root), tensor, op);
  if (reduction) detail::reduce(group_, call_on(tensor, "reduce", root).with_op(*reduction), data);
  if (rank() == root && !data.is_alias_of(tensor)) copy_values(tensor, data);
}

void Collectives::all_gather(const Tensors& outputs, const at::Tensor& input) const {
  if (!are_uneven(outputs) || std::ssize(outputs) != group_.size()) {
    require_parts(call("all_gather"), outputs, input);
    const bool are_alike = std::ranges::all_of(
        outputs, [&](const at::Tensor& output) { return output.sizes() == input.sizes(); });
    const Call gather = are_alike ? call_on(input, "all_gather") : call("all_gather");
    return detail::gather_into(group_, gather, in_core_order(outputs), input);
  }
  const std::string name = fmt::format("all_gather(sizes {})", fmt::join(counts_of(outputs), ", "));
  if (!is_like(outputs[rank()], input)) {
    refuse(call(name),
           fmt::format("expected this rank's part to be like {}, got {}. Correct either.",
                       detail::describe_tensor(outputs[rank()]), detail::describe_tensor(input)));
  }
  const Tensors parts = detail::gather_ragged(group_, call(name), input.reshape(-1));
  for (int rank = 0; rank < group_.size(); ++rank)
    copy_values(outputs[rank], parts[order_.in_core(rank)]);
}

void Collectives::all_gather(const at::Tensor& output, const at::Tensor& input) const {
  fill(call("all_gather"), output, input, [&](const at::Tensor& parts) {
    detail::all_gather_into(group_, call_on(input, "all_gather"), parts, input);
  });
}

void Collectives::gather(const Tensors& outputs, const at::Tensor& input, std::int64_t root) const {
  if (rank() == root) require_parts(call("gather", root), outputs, input);
  detail::gather_into(group_, call("gather", root),
                      rank() == root ? in_core_order(outputs) : Tensors(), input);
}

void Collectives::gather(const at::Tensor& output, const at::Tensor& input,
                         std::int64_t root) const {
  if (rank() != root) return gather(Tensors(), input, root);
  fill(call("gather", root), output, input, [&](const at::Tensor& parts) {
    detail::gather_into(group_, call("gather", root), parts.unbind(), input);
  });
}

void Collectives::scatter(const at::Tensor& output, const Tensors& inputs,
                          std::int64_t root) const {
  const Call scatter = call("scatter", root);
  if (rank() == root) require_parts(scatter, inputs, output);
  detail::scatter_into(group_, scatter, unversioned(output),
                       rank() == root ? in_core_order(inputs) : Tensors());
}

void Collectives::reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                                 const ReduceOp& op) const {
  const Call scatter = call("reduce_scatter");
  const at::Tensor parts = as_parts(scatter, operand_of(input, op), output);
  const std::optional<Reduce> reduction = reduction_for(op, input);
  if (!reduction) return copy_values(output, emulate(scatter, parts, op)[group_.rank()]);
  detail::reduce_scatter_into(group_, scatter.with_op(*reduction), unversioned(output), parts);
}

void Collectives::reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                                 const ReduceOp& op) const {
  if (!are_uneven(inputs) || std::ssize(inputs) != group_.size()) {
    require_parts(call("reduce_scatter"), inputs, output);
    Tensors flat;
    for (const at::Tensor& input : inputs) flat.push_back(input.reshape(-1));
    return reduce_scatter(output, at::cat(flat), op);
  }
  if (!is_like(inputs[rank()], output)) {
    refuse(call("reduce_scatter"),
           fmt::format("expected room for {}, got {}. Allocate that.",
                       detail::describe_tensor(inputs[rank()]), detail::describe_tensor(output)));
  }
  for (int root = 0; root < group_.size(); ++root) {
    const at::Tensor part = root == rank() ? inputs[root].clone() : inputs[root];
    reduce(part, op, root);
    if (root == rank()) copy_values(output, part);
  }
}

void Collectives::all_to_all(const Tensors& outputs, const Tensors& inputs) const {
  require_count(inputs.size(), group_.size());
  require_count(outputs.size(), group_.size());
  Tensors sent = in_core_order(inputs);
  for (at::Tensor& part : sent) part = part.reshape(-1);
  const Tensors room = in_core_order(outputs);
  const Tensors received = detail::all_to_all_ragged(group_, call("all_to_all"), sent, room);

  Call verdict = call("all_to_all");
  for (int rank = 0; rank < group_.size(); ++rank) {
    const at::Tensor& part = received[order_.in_core(rank)];
    if (is_like(part, outputs[rank])) continue;
    verdict.set_error(fmt::format("expected {} from rank {}, got {}. Correct the sizes on either.",
                                  detail::describe_tensor(outputs[rank]),
                                  group_.members()[order_.in_core(rank)],
                                  detail::describe_tensor(part)));
  }
  group_.check(verdict);
  for (int rank = 0; rank < group_.size(); ++rank) copy_values(room[rank], received[rank]);
}

void Collectives::all_to_all(const at::Tensor& output, const at::Tensor& input,
                             at::IntArrayRef output_rows, at::IntArrayRef input_rows) const {
  Call opening = call("all_to_all_single");
  const Tensors outputs = split_rows(opening, output, output_rows);
  const Tensors inputs = split_rows(opening, input, input_rows);
  // One rank's parts may happen to be equal where another's are not.
  opening.header.set(detail::CheckHeader::any,
                     are_uneven(outputs) || are_uneven(inputs) || !is_like(output, input));
  if (group_.check(opening).has(detail::CheckHeader::any)) return all_to_all(outputs, inputs);
  const Call exchange = call("all_to_all_single");
  const at::Tensor sent = as_parts(exchange, input, inputs.front());
  fill(exchange, output, inputs.front(), [&](const at::Tensor& parts) {
    copy_values(parts, detail::all_to_all(group_, exchange, sent, parts));
  });
}

}  // namespace lockstep::python
