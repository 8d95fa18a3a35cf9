#include "comm/src/backends/c10d/wire_format.h"

#include <limits>

#include <ATen/ops/cat.h>

#include "comm/internal/tensors.h"
#include "comm/src/backends/reduction.h"

namespace lockstep::detail {

bool WireFormat::exists(at::ScalarType dtype, Reduce op) {
  // LibTorch has few device kernels for the wide unsigned types.
  if (dtype == at::kUInt16 || dtype == at::kUInt32 || dtype == at::kUInt64) return false;
  return !at::isComplexType(dtype) || op != Reduce::product;
}

WireFormat::WireFormat(at::ScalarType dtype, Reduce op, int ranks, bool keeps_half)
    : dtype_(dtype), op_(op), ranks_(ranks), keeps_half_(keeps_half) {}

bool WireFormat::is_native_half() const {
  // The sum of two values is rounded once in either type.
  return (dtype_ == at::kHalf || dtype_ == at::kBFloat16) &&
         (keeps_half_ || (ranks_ == 2 && op_ != Reduce::mean));
}

Reduce WireFormat::op() const {
  // NCCL's own mean divides first, so that it does not overflow.
  if (is_native_half()) return op_;
  return dtype_ == at::kBool ? logical_form(op_) : undivided(op_);
}

bool WireFormat::marks_nan() const {
  return at::isFloatingType(dtype_) && (op_ == Reduce::min || op_ == Reduce::max);
}

at::Tensor WireFormat::encode(const at::Tensor& data, std::int64_t parts) const {
  const at::Tensor rows = as_real(data).view({parts, -1});
  if (dtype_ == at::kBool) return rows.to(at::kByte);
  if (dtype_ == at::kShort) return rows.to(at::kInt);
  if (!marks_nan()) return is_native_half() ? rows : rows.to(accumulation_type(rows.scalar_type()));
  // A mark for each NaN, with the sign that wins this reduction.
  return at::cat({rows, rows.isnan().to(dtype_).mul_(op_ == Reduce::min ? -1 : 1)}, 1);
}

void WireFormat::decode(const at::Tensor& row, const at::Tensor& result) const {
  const at::Tensor target = as_real(result).view(-1);
  at::Tensor values = row.view(-1);
  if (marks_nan()) {
    const auto halves = values.chunk(2);
    values = halves[0].masked_fill_(halves[1].ne(0), std::numeric_limits<double>::quiet_NaN());
  }
  if (op_ == Reduce::mean && !is_native_half()) values.div_(ranks_);
  if (!values.is_alias_of(target)) target.copy_(values);
}

}  // namespace lockstep::detail
