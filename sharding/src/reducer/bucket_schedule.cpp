#include "sharding/src/reducer/bucket_schedule.h"

#include <algorithm>

namespace lockstep::detail {

void BucketSchedule::send(int count) {
  buckets_.launch_first(
      std::max(std::min(count, buckets_.count_regular()), is_eager_ ? buckets_.count_full() : 0));
}

void BucketSchedule::begin_pass(Outlook outlook, bool is_last) {
  const bool may_send = is_last && may_send_buckets(outlook);
  group_.defer(this);
  has_ended_passes_ = false;
  follows_layer_calls_ =
      may_send && outlook.expects_layer_calls && group_.count_joinable_groups() == 1;
  is_eager_ |= may_send && !outlook.expects_layer_calls;
  if (is_eager_) send(0);
}

void BucketSchedule::end_passes(Outlook outlook, CollectiveCall& call) {
  const auto send_regular = [&] {
    if (!may_send_buckets(outlook)) return;
    is_eager_ = true;
    send(buckets_.count_regular());
  };
  begin_pass(outlook, /*is_last=*/true);
  has_ended_passes_ = true;
  if (!outlook.expects_layer_calls) send_regular();
  group_.join_calls(call, send_regular);
  group_.defer(nullptr);
}

void BucketSchedule::before_expected_call(CheckHeader& header) const {
  if (!follows_layer_calls_) return DeferredWork::before_expected_call(header);
  header.deferred_ready = has_ended_passes_ ? buckets_.count_regular() : buckets_.count_full();
  header.set(CheckHeader::expects_calls, !has_ended_passes_ && group_.expected_calls().any());
}

void BucketSchedule::after_expected_call(const CheckHeader& outcome) {
  if (!follows_layer_calls_) return;
  is_eager_ |= !outcome.has(CheckHeader::expects_calls);
  send(outcome.deferred_ready);
}

}  // namespace lockstep::detail
