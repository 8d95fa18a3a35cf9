#include "comm/src/collectives/consensus.h"

#include <algorithm>
#include <sstream>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

namespace lockstep::detail {

namespace {

std::string text_from(int root, GroupImpl& group, CollectiveCall call, const std::string& text) {
  call.header.count = group.rank() == root ? std::ssize(text) : 0;
  const std::int64_t length = group.check(call).count;
  if (length == 0) return {};
  const at::Tensor bytes = at::empty({length}, at::kByte);
  char* const characters = static_cast<char*>(bytes.data_ptr());
  if (group.rank() == root) text.copy(characters, length);
  group.host().broadcast(bytes, root);
  return {characters, characters + length};
}

}  // namespace

std::string broadcast_text(GroupImpl& group, const CollectiveCall& call, const std::string& text) {
  return text_from(0, group, call, text);
}

std::optional<RankText> first_text(GroupImpl& group, CollectiveCall call, const std::string& text) {
  if (!text.empty()) call.header.first_rank = group.rank();
  const int first = group.check(call).first_rank;
  if (first == CheckHeader::kNone) return std::nullopt;
  return RankText{group.members()[first], text_from(first, group, std::move(call), text)};
}

bool have_same_hash(GroupImpl& group, CollectiveCall call, std::uint64_t hash) {
  call.header.set_fingerprint(hash);
  return !group.check(call).has(CheckHeader::fingerprints_differ);
}

void require_same(GroupImpl& group, CollectiveCall call, const std::vector<std::string>& facts,
                  std::string_view remedy) {
  std::string joined;
  for (const std::string& fact : facts) joined += fact + '\0';
  std::istringstream stream(broadcast_text(group, call, joined));
  std::vector<std::string> expected;
  for (std::string fact; std::getline(stream, fact, '\0');) expected.push_back(fact);

  const auto [ours, theirs] = std::ranges::mismatch(facts, expected);
  if (ours != facts.end() || theirs != expected.end()) {
    call.set_error(fmt::format(
        "found {}, where rank {} has {}. {}", ours != facts.end() ? *ours : "nothing more",
        group.members().front(), theirs != expected.end() ? *theirs : "nothing more", remedy));
  }
  group.check(call);
}

}  // namespace lockstep::detail
