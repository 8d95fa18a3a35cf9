#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "python/src/c10d/operation.h"
#include "python/src/c10d/rank_order.h"

namespace lockstep::python {

/// c10d's collectives as blocking calls on the core. Ranks are c10d's, shapes may differ by merged
/// dimensions, and autograd sees no tensor change. A bad argument throws on all ranks.
class Collectives {
 public:
  /// The arguments must outlive this object.
  Collectives(detail::GroupImpl& group, const RankOrder& order, const CallSite& site,
              bool may_use_gpu_link)
      : group_(group), order_(order), site_(site), may_use_gpu_link_(may_use_gpu_link) {}

  /// Refuses the call unless a list has `count` entries.
  void require_count(std::size_t length, std::size_t count) const;
  /// The one entry of a list. c10d no longer takes an entry for each of a process's GPUs.
  template <class List>
  [[nodiscard]] const List::value_type& only(const List& list) const {
    require_count(list.size(), 1);
    return list.front();
  }

  /// Like NCCL's barrier, this also waits for the work on the GPU's current stream, which `queued`
  /// marks.
  void barrier(const std::shared_ptr<c10::Event>& queued) const;
  void monitored_barrier(bool names_all) const;
  void broadcast(const at::Tensor& tensor, std::int64_t root) const;
  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  void reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) const;

  /// The parts of these lists may differ in size.
  void all_gather(const Tensors& outputs, const at::Tensor& input) const;
  void reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                      const c10d::ReduceOp& op) const;
  void all_to_all(const Tensors& outputs, const Tensors& inputs) const;

  void gather(const Tensors& outputs, const at::Tensor& input, std::int64_t root) const;
  void scatter(const at::Tensor& output, const Tensors& inputs, std::int64_t root) const;

  /// In these forms, all parts are in one tensor.
  void all_gather(const at::Tensor& output, const at::Tensor& input) const;
  void gather(const at::Tensor& output, const at::Tensor& input, std::int64_t root) const;
  void reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                      const c10d::ReduceOp& op) const;
  /// An empty list of rows stands for equal parts.
  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_rows,
                  at::IntArrayRef input_rows) const;

 private:
  using Call = detail::CollectiveCall;

  [[nodiscard]] int rank() const { return order_.in_c10d(group_.rank()); }
  [[nodiscard]] Call call(std::string_view operation, std::optional<std::int64_t> root = {}) const;
  /// For a call in which each rank's `tensor` stands for the same tensor. See
  /// `CheckHeader::set_shape`.
  [[nodiscard]] Call call_on(const at::Tensor& tensor, std::string_view operation,
                             std::optional<std::int64_t> root = {}) const;
  [[noreturn]] void refuse(Call call, std::string problem) const;
  /// Refuses `call` unless there is a tensor for each rank, of the dtype and size of `like`.
  void require_parts(const Call& call, const Tensors& parts, const at::Tensor& like) const;

  /// The tensors of one of c10d's lists, by the core's ranks.
  [[nodiscard]] Tensors in_core_order(const Tensors& parts) const;
  /// These convert c10d's whole tensors to and from the core's `[size, ...]`.
  [[nodiscard]] at::Tensor as_parts(const Call& call, const at::Tensor& whole,
                                    const at::Tensor& like) const;
  void fill(const Call& call, const at::Tensor& whole, const at::Tensor& like,
            const std::function<void(const at::Tensor& parts)>& produce) const;
  [[nodiscard]] Tensors split_rows(const Call& call, const at::Tensor& whole,
                                   at::IntArrayRef rows) const;

  /// For the reductions that the core lacks. Returns the result, on every rank.
  [[nodiscard]] at::Tensor emulate(Call call, const at::Tensor& input,
                                   const c10d::ReduceOp& op) const;
  void all_reduce_sparse(const at::Tensor& tensor, const c10d::ReduceOp& op) const;

  detail::GroupImpl& group_;
  const RankOrder& order_;
  const CallSite& site_;
  bool may_use_gpu_link_;
  detail::BelowAutograd guard_;
};

}  // namespace lockstep::python
