#include "comm/src/consensus.h"

#include <algorithm>
#include <sstream>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

namespace lockstep::detail {

std::string broadcast_text(Communicator& group, const Signature& call, const std::string& text) {
  Signature opening = call;
  opening.ballot.total = group.rank() == 0 ? std::ssize(text) : 0;
  const std::int64_t length = group.agree(opening).total;
  if (length == 0) return {};
  const at::Tensor bytes = at::empty({length}, at::kByte);
  char* const characters = static_cast<char*>(bytes.data_ptr());
  if (group.rank() == 0) text.copy(characters, length);
  group.host().broadcast(bytes, 0);
  return {characters, characters + length};
}

void require_same(Communicator& group, Signature call, const std::vector<std::string>& facts,
                  std::string_view remedy) {
  std::string joined;
  for (const std::string& fact : facts) joined += fact + '\0';
  std::istringstream stream(broadcast_text(group, call, joined));
  std::vector<std::string> expected;
  for (std::string fact; std::getline(stream, fact, '\0');) expected.push_back(fact);

  const auto [ours, theirs] = std::ranges::mismatch(facts, expected);
  if (ours != facts.end() || theirs != expected.end()) {
    call.object(fmt::format("found {}, where rank {} has {}. {}",
                            ours != facts.end() ? *ours : "nothing more", group.members().front(),
                            theirs != expected.end() ? *theirs : "nothing more", remedy));
  }
  group.agree(call);
}

}  // namespace lockstep::detail
