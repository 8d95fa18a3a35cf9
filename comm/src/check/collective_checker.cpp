#include "comm/src/check/collective_checker.h"

#include <vector>

#include <ATen/ops/from_blob.h>

#include <lockstep/error.h>

#include "comm/src/check/mismatch_report.h"

namespace lockstep::detail {

Ballot Agreement::reach(const Signature& call, std::span<const std::byte> payload) {
  // An error can end a rank's listening in mid-round.
  if (listening_) finish_round(call);

  Ballot ballot = call.ballot;
  ballot.digest = call.digest();
  ballot.flags |= Ballot::calling;
  if (!call.problem.empty()) ballot.flags |= Ballot::objected;
  while (true) {
    post(ballot, payload);
    const Ballot outcome = finish_round(call);
    if (!outcome.has(Ballot::following)) return outcome;
  }
}

void Agreement::post(const Ballot& ballot, std::span<const std::byte> payload) {
  watch_.count_check();
  link_.rendezvous->post(ballot, payload);
}

void Agreement::listen() {
  if (!listening_) post({.flags = Ballot::following}, {});
  listening_ = true;
}

std::optional<Ballot> Agreement::poll() {
  std::optional<Ballot> outcome = link_.rendezvous->poll();
  if (outcome) listening_ = false;
  return outcome;
}

Ballot Agreement::finish_round(const Signature& own) {
  std::optional<Ballot> outcome;
  watch_.wait(
      Watch::For::check, [&] { return (outcome = poll()).has_value(); },
      [this] { return link_.rendezvous->absent(); });
  throw_if_failed(*outcome, own);
  return *outcome;
}

void Agreement::throw_if_failed(const Ballot& outcome, const Signature& own) {
  if (!outcome.has(Ballot::disagreed | Ballot::objected)) return;
  ++failures_;

  Testimony mine(own);
  std::vector<Testimony> all(members_.size());
  const auto as_bytes = [](std::span<Testimony> records) {
    return at::from_blob(records.data(), static_cast<std::int64_t>(records.size_bytes()),
                         at::kByte);
  };
  // Owning copies, since after a timeout MPI may touch its buffers later.
  const at::Tensor received = as_bytes(all).clone();
  link_.transport->all_gather(received, as_bytes({&mine, 1}).clone());
  as_bytes(all).copy_(received);

  if (!outcome.has(Ballot::objected)) throw MismatchError(explain_mismatch(all, members_));
  const std::string message = explain_objection(all, members_);
  if (outcome.has(Ballot::broken)) watch_.break_links(message);
  throw Error(message);
}

}  // namespace lockstep::detail
