#include "tests/metrics/support.h"

#include "comm/src/communicator.h"

namespace lockstep::testing {
namespace {

int agreements = 0;

}  // namespace

// The linker sends calls of Communicator::agree to the second of these, and the first to it.
#define LOCKSTEP_AGREE                            \
  "_ZN8lockstep6detail12Communicator5agreeERNS0_" \
  "9SignatureESt4spanIKSt4byteLm18446744073709551615EE"
detail::Ballot real_agree(detail::Communicator* group, detail::Signature& call,
                          std::span<const std::byte> payload) asm("__real_" LOCKSTEP_AGREE);
detail::Ballot counting_agree(detail::Communicator* group, detail::Signature& call,
                              std::span<const std::byte> payload) asm("__wrap_" LOCKSTEP_AGREE);

detail::Ballot counting_agree(detail::Communicator* group, detail::Signature& call,
                              std::span<const std::byte> payload) {
  ++agreements;
  return real_agree(group, call, payload);
}

int collectives_in(const std::function<void()>& action) {
  const int before = agreements;
  action();
  return agreements - before;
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
