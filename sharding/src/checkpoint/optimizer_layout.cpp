#include "sharding/src/checkpoint/optimizer_layout.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include "comm/internal/tensors.h"

namespace lockstep::detail {
namespace {

/// One parameter's row in the index of a packed optimizer.
struct IndexRow {
  /// -1 where the algorithm does not count, or the parameter has no state.
  std::int64_t step;
  /// A bit for each of `saved_quantities` that it has.
  std::int64_t quantities;
  std::int64_t turn;
};
constexpr std::int64_t kIndexColumns = sizeof(IndexRow) / sizeof(std::int64_t);

std::string key_of(std::size_t number, std::string_view quantity, std::string_view last) {
  return fmt::format("optimizer/{}/{}/{}", number, quantity, last);
}

std::string index_key(std::size_t number) {
  return fmt::format("optimizer/{}/index", number);
}

at::ScalarType packed_dtype(const OptimizerAdapter::Member& member) {
  return accumulation_type(member.parameter.scalar_type());
}

std::string packed_key(std::size_t number, std::string_view quantity, at::ScalarType dtype) {
  return key_of(number, quantity, c10::getDtypeNames(dtype).first);
}

/// In alphabetical order.
std::vector<std::string> saved_quantities(const Algorithm& algorithm) {
  std::vector<std::string> names = algorithm.quantities;
  names.emplace_back("master");
  std::ranges::sort(names);
  return names;
}

void add_by_parameter(RankContents& contents, std::size_t number, const OptimizerAdapter& adapter) {
  for (const OptimizerAdapter::Member& member : adapter.members) {
    const Moments moments = adapter.moments_of(member);
    // Adagrad's constructor gives state even to parameters that are frozen.
    if (moments.step == 0) continue;
    for (const auto& [quantity, tensor] : moments.tensors)
      contents.tensors.push_back({key_of(number, quantity, member.name), tensor});
    if (!moments.step) continue;
    contents.tensors.push_back(
        {key_of(number, "step", member.name), at::scalar_tensor(*moments.step, at::kLong)});
  }
}

/// Returns this rank's view of the index, which lacks the parameters that it has no part of.
at::Tensor add_packed(RankContents& contents, std::size_t number, const OptimizerAdapter& adapter) {
  const std::vector<std::string> quantities = saved_quantities(*adapter.algorithm);
  at::Tensor index = at::empty({std::ssize(adapter.members), kIndexColumns}, at::kLong);
  auto* row = static_cast<IndexRow*>(index.data_ptr());
  std::map<std::pair<std::size_t, at::ScalarType>, JoinedTensor> vectors;
  for (const OptimizerAdapter::Member& member : adapter.members) {
    Moments moments = adapter.moments_of(member);
    if (member.master != nullptr && member.master->defined())
      moments.tensors["master"] = *member.master;
    *row = {moments.step.value_or(-1), 0, member.piece->partition.turn()};
    for (std::size_t bit = 0; bit < quantities.size(); ++bit) {
      const auto found = moments.tensors.find(quantities[bit]);
      if (found == moments.tensors.end()) continue;
      row->quantities |= 1 << bit;
      JoinedTensor& vector = vectors[{bit, packed_dtype(member)}];
      vector.shape[0] += vector.parts.emplace_back(found->second.to(packed_dtype(member))).numel();
    }
    ++row;
  }
  for (auto& [kind, vector] : vectors) {
    vector.name = packed_key(number, quantities[kind.first], kind.second);
    contents.joined.push_back(std::move(vector));
  }
  return index;
}

/// Copies what `values`, which are `range` of a tensor, have in common with its saved `part`. That
/// lies in `entry` from `offset` on.
void read_overlap(const at::Tensor& values, Range range, Range part, const TensorFile& file,
                  const TensorFile::Entry& entry, std::int64_t offset) {
  const Range saved = range.within(part);
  if (saved.size() <= 0) return;
  file.open(entry).read_into(values.narrow(0, part.within(range).begin, saved.size()),
                             offset + saved.begin);
}

/// Memory for the member's range of a quantity; undefined if the member has no use for it.
at::Tensor empty_range(const OptimizerAdapter::Member& member, std::string_view quantity) {
  if (member.range.size() == 0 || (quantity == "master" && member.master == nullptr)) return {};
  const at::TensorOptions options = member.parameter.options();
  return at::empty({member.range.size()},
                   member.master != nullptr ? options.dtype(at::kFloat) : options);
}

std::int64_t read_step(const TensorFile& file, const TensorFile::Entry& entry,
                       std::string_view key) {
  const std::int64_t step =
      entry.dtype == at::kLong && entry.numel == 1 ? file.read(entry).item<std::int64_t>() : -1;
  if (step < 0 || step == INT64_MAX)
    throw DamagedFile(file.path(), fmt::format("'{}' is not a count", key));
  return step;
}

/// A key for each quantity of each parameter, whose parts make the whole in the order of `ranks`.
SavedMoments read_by_parameter(RankFiles& files, int ranks, std::size_t number,
                               const OptimizerAdapter& adapter) {
  SavedMoments all;
  for (const OptimizerAdapter::Member& member : adapter.members) {
    Moments& moments = all[member.name];
    const std::string step_key = key_of(number, "step", member.name);
    for (int rank = 0; rank < ranks && !moments.step; ++rank) {
      if (const TensorFile::Entry* entry = files[rank].find(step_key))
        moments.step = read_step(files[rank], *entry, step_key);
    }
    for (const std::string& quantity : saved_quantities(*adapter.algorithm)) {
      const std::string key = key_of(number, quantity, member.name);
      at::Tensor values;
      std::int64_t position = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const TensorFile::Entry* entry = files[rank].find(key);
        if (entry == nullptr) continue;
        if (!values.defined()) values = empty_range(member, quantity);
        if (!values.defined()) break;
        const Range part{position, position + entry->numel};
        read_overlap(values, member.range, part, files[rank], *entry, 0);
        position = part.end;
      }
      if (!values.defined()) continue;
      if (position != member.parameter.numel()) {
        throw DamagedFile(files.checkpoint(), fmt::format("expected {} elements of '{}', got {}",
                                                          member.parameter.numel(), key, position));
      }
      moments.tensors[quantity] = values;
    }
  }
  return all;
}

/// One rank's vector of a quantity and a dtype, and the parts of it that this rank needs.
struct SavedVector {
  struct Part {
    /// The member's range of the quantity, which the part overlaps.
    at::Tensor values;
    Range range;
    /// The part's place in its parameter, and its start in the vector.
    Range saved;
    std::int64_t offset;
  };
  std::int64_t length = 0;
  std::vector<Part> needed;
};

/// A vector for each rank, quantity and dtype, and one index that says where the parts are.
SavedMoments read_packed(RankFiles& files, const Manifest::Optimizer& saved, std::size_t number,
                         const OptimizerAdapter& adapter) {
  std::map<std::string_view, const OptimizerAdapter::Member*> members;
  for (const OptimizerAdapter::Member& member : adapter.members) members[member.name] = &member;
  const auto refuse = [&] {
    throw DamagedFile(files[0].path(), fmt::format("it has no sound '{}'", index_key(number)));
  };
  const TensorFile::Entry* entry = files[0].find(index_key(number));
  if (entry == nullptr || entry->dtype != at::kLong ||
      entry->shape != std::vector<std::int64_t>{std::ssize(members), kIndexColumns}) {
    refuse();
  }
  const at::Tensor index = files[0].read(*entry);
  const std::vector<std::string> quantities = saved_quantities(*adapter.algorithm);

  SavedMoments all;
  std::map<std::tuple<int, std::size_t, at::ScalarType>, SavedVector> vectors;
  for (const Manifest::ParameterGroup& group : saved.groups) {
    for (const std::string& name : group.parameters) {
      if (all.contains(name)) refuse();
      const IndexRow row = static_cast<const IndexRow*>(index.const_data_ptr())[all.size()];
      if (row.step == INT64_MAX || row.turn < 0 || row.turn >= files.size()) refuse();
      const OptimizerAdapter::Member& member = *members.at(name);
      const Partition partition(member.parameter.numel(), files.size(), row.turn);
      Moments& moments = all[name];
      if (row.step >= 0) moments.step = row.step;
      for (std::size_t bit = 0; bit < quantities.size(); ++bit) {
        if ((row.quantities >> bit & 1) == 0) continue;
        const at::Tensor values = empty_range(member, quantities[bit]);
        if (values.defined()) moments.tensors[quantities[bit]] = values;
        for (int rank = 0; rank < files.size(); ++rank) {
          SavedVector& vector = vectors[{rank, bit, packed_dtype(member)}];
          const Range part = partition.of(rank);
          if (values.defined() && member.range.within(part).size() > 0)
            vector.needed.push_back({values, member.range, part, vector.length});
          vector.length += part.size();
        }
      }
    }
  }

  for (const auto& [kind, vector] : vectors) {
    if (vector.needed.empty()) continue;
    const auto [rank, bit, dtype] = kind;
    const std::string key = packed_key(number, quantities[bit], dtype);
    entry = files[rank].find(key);
    if (entry == nullptr || entry->numel != vector.length || entry->dtype != dtype) {
      throw DamagedFile(files[rank].path(),
                        fmt::format("expected {} elements in '{}'", vector.length, key));
    }
    for (const SavedVector::Part& part : vector.needed)
      read_overlap(part.values, part.range, part.saved, files[rank], *entry, part.offset);
  }
  return all;
}

}  // namespace

void add_optimizer_state(RankContents& contents, std::size_t number,
                         const OptimizerAdapter& adapter, CheckedGroup& group,
                         CollectiveCall call) {
  if (adapter.shard == nullptr) {
    if (group.rank() == 0) call.attempt([&] { add_by_parameter(contents, number, adapter); });
    group.check(call);
    return;
  }
  at::Tensor index;
  call.attempt([&] { index = add_packed(contents, number, adapter); });
  all_reduce(group, call.with_op(Reduce::max), index);
  if (group.rank() == 0) contents.tensors.push_back({index_key(number), index});
}

SavedMoments read_optimizer_state(RankFiles& files, const Manifest& manifest, std::size_t number,
                                  const OptimizerAdapter& adapter) {
  const Manifest::Optimizer& saved = manifest.optimizers[number];
  if (saved.is_packed) return read_packed(files, saved, number, adapter);
  // Format 1 had a sharded optimizer's parts under these keys too.
  return read_by_parameter(files, manifest.version < 2 ? files.size() : 1, number, adapter);
}

}  // namespace lockstep::detail
