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
  /// A bit for each of `packed_quantities` that it has.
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
std::vector<std::string> packed_quantities(const Algorithm& algorithm) {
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
  const std::vector<std::string> quantities = packed_quantities(*adapter.algorithm);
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
  values.narrow(0, part.within(range).begin, saved.size())
      .copy_(file.read(entry, offset + saved.begin, saved.size()));
}

at::Tensor empty_range(const OptimizerAdapter::Member& member, at::ScalarType dtype) {
  return at::empty({member.range.size()}, member.parameter.options().dtype(dtype));
}

/// A key for each quantity of each parameter, whose parts make the whole in the order of ranks.
class SavedByParameter final : public SavedOptimizer {
 public:
  SavedByParameter(RankFiles& files, int ranks, std::size_t number)
      : files_(files), ranks_(ranks), number_(number) {}

  at::Tensor read(const std::string& quantity, const OptimizerAdapter::Member& member,
                  at::ScalarType dtype) override {
    const std::string key = key_of(number_, quantity, member.name);
    at::Tensor values;
    std::int64_t position = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      const TensorFile::Entry* entry = files_[rank].find(key);
      if (entry == nullptr) continue;
      if (!values.defined()) values = empty_range(member, dtype);
      read_overlap(values, member.range, {position, position + entry->numel}, files_[rank], *entry,
                   0);
      position += entry->numel;
    }
    if (values.defined() && position != member.parameter.numel()) {
      throw DamagedFile(files_.checkpoint(), fmt::format("expected {} elements of '{}', got {}",
                                                         member.parameter.numel(), key, position));
    }
    return values;
  }

  std::optional<std::int64_t> step_of(const OptimizerAdapter::Member& member) override {
    const std::string key = key_of(number_, "step", member.name);
    for (int rank = 0; rank < ranks_; ++rank) {
      const TensorFile& file = files_[rank];
      const TensorFile::Entry* entry = file.find(key);
      if (entry == nullptr) continue;
      const std::int64_t step = entry->dtype == at::kLong && entry->numel == 1
                                    ? file.read(*entry).item<std::int64_t>()
                                    : -1;
      if (step < 0 || step == INT64_MAX)
        throw DamagedFile(file.path(), fmt::format("'{}' is not a count", key));
      return step;
    }
    return std::nullopt;
  }

 private:
  RankFiles& files_;
  int ranks_;
  std::size_t number_;
};

/// A vector for each rank, quantity and dtype, and one index that says where the parts are.
class SavedPacked final : public SavedOptimizer {
 public:
  SavedPacked(RankFiles& files, const Manifest::Optimizer& saved, std::size_t number,
              const OptimizerAdapter& adapter)
      : files_(files), number_(number), quantities_(packed_quantities(*adapter.algorithm)) {
    std::map<std::string_view, const OptimizerAdapter::Member*> members;
    for (const OptimizerAdapter::Member& member : adapter.members) members[member.name] = &member;
    const TensorFile::Entry* entry = files[0].find(index_key(number));
    const auto refuse = [&] {
      throw DamagedFile(files[0].path(), fmt::format("it has no sound '{}'", index_key(number)));
    };
    if (entry == nullptr || entry->dtype != at::kLong ||
        entry->shape != std::vector<std::int64_t>{std::ssize(members), kIndexColumns}) {
      refuse();
    }
    const at::Tensor index = files[0].read(*entry);
    for (const Manifest::ParameterGroup& group : saved.groups) {
      for (const std::string& name : group.parameters) {
        if (!places_.emplace(name, rows_.size()).second) refuse();
        const IndexRow row = static_cast<const IndexRow*>(index.const_data_ptr())[rows_.size()];
        if (row.step == INT64_MAX || row.turn < 0 || row.turn >= files.size()) refuse();
        const OptimizerAdapter::Member& member = *members.at(name);
        rows_.push_back(
            {row, packed_dtype(member), {member.parameter.numel(), files.size(), row.turn}});
      }
    }
  }

  at::Tensor read(const std::string& quantity, const OptimizerAdapter::Member& member,
                  at::ScalarType dtype) override {
    const std::size_t place = places_.at(member.name);
    const Row& row = rows_[place];
    const auto bit =
        static_cast<int>(std::ranges::find(quantities_, quantity) - quantities_.begin());
    if (!row.has(bit)) return {};
    at::Tensor values = empty_range(member, dtype);
    for (int rank = 0; rank < files_.size(); ++rank) {
      const Range part = row.partition.of(rank);
      if (member.range.within(part).size() <= 0) continue;
      const Vector& vector = vector_of(rank, bit, row.dtype);
      read_overlap(values, member.range, part, files_[rank], *vector.entry, vector.offsets[place]);
    }
    return values;
  }

  std::optional<std::int64_t> step_of(const OptimizerAdapter::Member& member) override {
    const std::int64_t step = rows_[places_.at(member.name)].index.step;
    return step < 0 ? std::nullopt : std::optional(step);
  }

 private:
  struct Row {
    [[nodiscard]] bool has(int bit) const { return (index.quantities >> bit & 1) != 0; }

    IndexRow index;
    at::ScalarType dtype;
    Partition partition;
  };
  struct Vector {
    const TensorFile::Entry* entry = nullptr;
    /// Of each row's part.
    std::vector<std::int64_t> offsets{};
  };

  const Vector& vector_of(int rank, int bit, at::ScalarType dtype) {
    Vector& vector = vectors_[{rank, bit, dtype}];
    if (vector.entry != nullptr) return vector;
    std::int64_t length = 0;
    for (const Row& row : rows_) {
      vector.offsets.push_back(length);
      if (row.has(bit) && row.dtype == dtype) length += row.partition.of(rank).size();
    }
    const std::string key = packed_key(number_, quantities_[bit], dtype);
    vector.entry = files_[rank].find(key);
    if (vector.entry != nullptr && vector.entry->numel == length && vector.entry->dtype == dtype)
      return vector;
    throw DamagedFile(files_[rank].path(),
                      fmt::format("expected {} elements in '{}'", length, key));
  }

  RankFiles& files_;
  std::size_t number_;
  std::vector<std::string> quantities_;
  std::vector<Row> rows_;
  std::map<std::string, std::size_t> places_;
  std::map<std::tuple<int, int, at::ScalarType>, Vector> vectors_;
};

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

std::unique_ptr<SavedOptimizer> open_optimizer(RankFiles& files, const Manifest& manifest,
                                               std::size_t number,
                                               const OptimizerAdapter& adapter) {
  const Manifest::Optimizer& saved = manifest.optimizers[number];
  if (saved.is_packed) return std::make_unique<SavedPacked>(files, saved, number, adapter);
  // Format 1 had a sharded optimizer's parts under these keys too.
  return std::make_unique<SavedByParameter>(files, manifest.version < 2 ? files.size() : 1, number);
}

}  // namespace lockstep::detail
