#include "comm/src/check/collective_checker.h"

#include <vector>

#include <ATen/ops/from_blob.h>

#include "comm/internal/errors.h"
#include "comm/src/check/mismatch_report.h"

namespace lockstep::detail {

CheckHeader CollectiveChecker::check(const CollectiveCall& call,
                                     std::span<const std::byte> payload) {
  // An error can end a rank's listening in mid-round.
  if (listening_) finish_round(call);

  CheckHeader header = call.header;
  header.digest = call.digest();
  header.flags |= CheckHeader::calling;
  if (!call.error.empty()) header.flags |= CheckHeader::has_error;
  while (true) {
    post(header, payload);
    const CheckHeader outcome = finish_round(call);
    if (!outcome.has(CheckHeader::listening)) return outcome;
  }
}

void CollectiveChecker::post(const CheckHeader& header, std::span<const std::byte> payload) {
  waiter_.count_check();
  host_.control->post(header, payload);
}

void CollectiveChecker::listen() {
  if (!listening_) post({.flags = CheckHeader::listening}, {});
  listening_ = true;
}

std::optional<CheckHeader> CollectiveChecker::poll() {
  std::optional<CheckHeader> outcome = host_.control->poll();
  if (!outcome) return outcome;
  listening_ = false;
  outcome->set(CheckHeader::mismatch, outcome->shapes_conflict());
  return outcome;
}

CheckHeader CollectiveChecker::finish_round(const CollectiveCall& own) {
  std::optional<CheckHeader> outcome;
  waiter_.wait(
      Waiter::For::check, [&] { return (outcome = poll()).has_value(); },
      [this] { return host_.control->absent(); });
  throw_if_failed(*outcome, own);
  return *outcome;
}

void CollectiveChecker::throw_if_failed(const CheckHeader& outcome, const CollectiveCall& own) {
  if (!outcome.has(CheckHeader::mismatch | CheckHeader::has_error)) return;
  ++failures_;

  RankDiagnostic mine(own);
  std::vector<RankDiagnostic> all(members_.size());
  const auto as_bytes = [](std::span<RankDiagnostic> records) {
    return at::from_blob(records.data(), static_cast<std::int64_t>(records.size_bytes()),
                         at::kByte);
  };
  // Owning copies, since after a timeout MPI may touch its buffers later.
  const at::Tensor received = as_bytes(all).clone();
  host_.backend->all_gather(received, as_bytes({&mine, 1}).clone());
  as_bytes(all).copy_(received);

  if (!outcome.has(CheckHeader::has_error))
    throw_error<MismatchError>(explain_mismatch(all, members_));
  auto [message, details] = explain_errors(all, members_);
  details.original = own.thrown;
  if (outcome.has(CheckHeader::broken)) waiter_.break_device(std::move(details));
  throw Error(message, std::move(details));
}

}  // namespace lockstep::detail
