#include "tests/metrics/support.h"

#include "comm/src/collectives/group_impl.h"

namespace lockstep::testing {

int collectives_in(const std::function<void()>& action) {
  const detail::Waiter& waiter = detail::GroupAccess::state(world()).waiter();
  const std::uint64_t before = waiter.checks();
  action();
  return static_cast<int>(waiter.checks() - before);
}

at::Tensor longs(const std::vector<std::int64_t>& values) {
  return at::tensor(values, at::kLong).to(device());
}

at::Tensor floats(const std::vector<float>& values) {
  return at::tensor(values, at::kFloat).to(device());
}

at::Tensor my_share(const at::Tensor& all) {
  return all.slice(0, rank(), std::nullopt, ranks());
}

}  // namespace lockstep::testing
