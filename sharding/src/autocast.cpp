#include <ATen/autocast_mode.h>
#include <fmt/format.h>

#include <lockstep/autocast.h>

#include "comm/internal/errors.h"

namespace lockstep {

Autocast::Autocast(c10::Device device, c10::ScalarType dtype)
    : device_type_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_type_)),
      previous_dtype_(at::autocast::get_autocast_dtype(device_type_)) {
  if (dtype != at::kBFloat16 && dtype != at::kHalf) {
    detail::throw_locally("Autocast", fmt::format("expected bfloat16 or float16, got {}. For full "
                                                  "precision, make no Autocast.",
                                                  c10::getDtypeNames(dtype).first));
  }
  at::autocast::set_autocast_enabled(device_type_, true);
  at::autocast::set_autocast_dtype(device_type_, dtype);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // The cache holds converted weights, which the optimizer is about to make stale.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_dtype(device_type_, previous_dtype_);
}

}  // namespace lockstep
