#include "comm/internal/consensus.h"

#include <algorithm>
#include <sstream>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

namespace {

std::string text_from(int root, CheckedGroup& group, CollectiveCall call, const std::string& text) {
  call.header.count = group.rank() == root ? std::ssize(text) : 0;
  const std::int64_t length = group.check(call).count;
  if (length == 0) return {};
  const at::Tensor bytes = at::empty({length}, at::kByte);
  char* const characters = static_cast<char*>(bytes.data_ptr());
  if (group.rank() == root) text.copy(characters, length);
  GroupImpl::behind(group).host().broadcast(bytes, root);
  return {characters, characters + length};
}

}  // namespace

std::string broadcast_text(CheckedGroup& group, const CollectiveCall& call,
                           const std::string& text) {
  return text_from(0, group, call, text);
}

std::optional<RankText> first_text(CheckedGroup& group, CollectiveCall call,
                                   const std::string& text) {
  if (!text.empty()) call.header.first_rank = group.rank();
  const int first = group.check(call).first_rank;
  if (first == CheckHeader::kNone) return std::nullopt;
  return RankText{group.members()[first], text_from(first, group, std::move(call), text)};
}

bool have_same_hash(CheckedGroup& group, CollectiveCall call, std::uint64_t hash) {
  call.header.set_fingerprint(hash);
  return !group.check(call).has(CheckHeader::fingerprints_differ);
}

void require_same(CheckedGroup& group, CollectiveCall call,
                  const std::vector<std::string>& config_lines, std::string_view remedy) {
  std::string joined;
  for (const std::string& line : config_lines) joined += line + '\0';
  std::istringstream stream(broadcast_text(group, call, joined));
  std::vector<std::string> expected;
  for (std::string line; std::getline(stream, line, '\0');) expected.push_back(line);

  const auto [ours, theirs] = std::ranges::mismatch(config_lines, expected);
  if (ours != config_lines.end() || theirs != expected.end()) {
    call.set_error(fmt::format(
        "found {}, where rank {} has {}. {}", ours != config_lines.end() ? *ours : "nothing more",
        group.members().front(), theirs != expected.end() ? *theirs : "nothing more", remedy));
  }
  group.check(call);
}

}  // namespace lockstep::detail
