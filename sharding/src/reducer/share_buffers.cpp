#include "sharding/src/reducer/share_buffers.h"

#include <map>

#include "comm/internal/consensus.h"
#include "comm/internal/tensors.h"
#include "sharding/src/tensors/segments.h"

namespace lockstep::detail {

void share_buffers(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                   const std::optional<at::Tensor>& share) {
  // The next batch's forward pass may have saved a buffer already, which this must not spoil.
  const BelowAutograd guard;
  std::map<at::ScalarType, std::vector<at::Tensor>> by_dtype;
  for (const auto& [name, tensor] : replica.buffers)
    by_dtype[tensor.scalar_type()].push_back(tensor);

  for (const auto& [dtype, buffers] : by_dtype) {
    std::vector<at::Tensor> plain;
    plain.reserve(buffers.size());
    std::vector<Segment> segments;
    for (const at::Tensor& buffer : buffers) {
      plain.push_back(send_to(replica.device(), buffer.contiguous()));
      segments.push_back({&plain.back(), {0, buffer.numel()}});
    }
    const bool averages = share && at::isFloatingType(dtype);
    const at::Tensor own = pack(segments);
    const at::Tensor values = averages ? own.clone() : own;
    broadcast(group, call.with_root(0), values);
    if (averages) {
      // As distances from rank 0's, so that constants keep their bits, infinite ones too.
      const at::Tensor distances =
          own.to(accumulation_type(dtype)).sub(values).mul_(*share).masked_fill_(own.eq(values), 0);
      all_reduce(group, call.with_op(Reduce::sum), distances);
      own.copy_(distances.add_(values));
    }
    unpack(own, segments);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (!plain[i].is_same(buffers[i])) buffers[i].copy_(plain[i]);
    }
  }
}

void catch_up_buffers(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                      IdleRanks idle) {
  const BelowAutograd guard;
  std::vector<at::Tensor> buffers;
  std::uint64_t shapes = 0;
  for (const auto& [name, tensor] : replica.buffers) {
    if (name.ends_with("running_mean") || name.ends_with("running_var") ||
        name.ends_with("num_batches_tracked")) {
      continue;
    }
    buffers.push_back(tensor);
    shapes = hash_combine(shapes, std::hash<std::string>{}(describe_tensor(tensor)));
  }
  // A cache that grows with a rank's inputs is that rank's own.
  if (!have_same_hash(group, call, shapes)) return;
  for (const at::Tensor& buffer : buffers) {
    const at::Tensor values = buffer.clone(at::MemoryFormat::Contiguous);
    broadcast(group, call.with_root(idle.first_other), values);
    if (idle.includes_this) buffer.copy_(values);
  }
}

}  // namespace lockstep::detail
