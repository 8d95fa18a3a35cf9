#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/ops/from_blob.h>

#include "comm/internal/group.h"

namespace lockstep::detail {

/// Collective. Every rank's `record`, which is sent as its bytes.
template <class Record>
  requires std::is_trivially_copyable_v<Record>
std::vector<Record> gather_records(CheckedGroup& group, const CollectiveCall& call, Record record) {
  const at::Tensor all =
      gather(group, call, at::from_blob(&record, {sizeof(record)}, at::kByte)).parts;
  const auto* const first = static_cast<const Record*>(all.const_data_ptr());
  return {first, first + group.size()};
}

/// Collective. Rank 0's `text`.
std::string broadcast_text(CheckedGroup& group, const CollectiveCall& call,
                           const std::string& text);

struct RankText {
  /// In the world.
  int rank;
  std::string text;
};

/// Collective. The `text` of the first rank that has one, of any length.
std::optional<RankText> first_text(CheckedGroup& group, CollectiveCall call,
                                   const std::string& text);

/// Collective. Whether all ranks have the same `hash`, by 31 of its bits.
bool have_same_hash(CheckedGroup& group, CollectiveCall call, std::uint64_t hash);

/// Collective. Throws on every rank unless all hold the same `config_lines`, one line each, as rank
/// 0. The message quotes the first that differs from both sides, followed by `remedy`.
void require_same(CheckedGroup& group, CollectiveCall call,
                  const std::vector<std::string>& config_lines, std::string_view remedy);

}  // namespace lockstep::detail
