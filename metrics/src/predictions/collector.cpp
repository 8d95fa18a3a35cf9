#include <ATen/ops/cat.h>
#include <fmt/format.h>

#include <lockstep/collector.h>
#include <lockstep/filler.h>
#include <lockstep/gather.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "metrics/src/inputs.h"
#include "metrics/src/predictions/npy_writer.h"

namespace lockstep {
namespace {

using namespace detail;

/// What a tensor costs besides its values, which for short ragged rows is most of it.
constexpr std::int64_t kTensorOverhead = 256;

/// The sum of these does not depend on the order, so completeness is checked in constant memory.
std::uint64_t hash_of_id(std::int64_t id) {
  return scramble(id + kGoldenStep);
}

at::Tensor copy_to_host(const at::Tensor& tensor) {
  return tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true,
                            at::MemoryFormat::Contiguous);
}

}  // namespace

struct Collector::State {
  Group group;
  std::int64_t num_samples;
  CollectorOptions options;
  std::optional<NpyWriter> file{};
  std::optional<RowForm> form{};
  std::int64_t count = 0;
  std::uint64_t id_hashes = 0;
  std::int64_t bytes = 0;
  std::vector<std::int64_t> ids{};
  /// A batch each, or a ragged row each.
  std::vector<at::Tensor> pieces{};
  /// The first failure, after which rows are missing.
  std::string problem{};

  /// `tensors` are one batch, or else the ragged rows. A failure is thrown, and remembered for
  /// `finish`.
  void append(const at::Tensor& rows, std::int64_t given, at::TensorList tensors, bool is_ragged) {
    CollectiveCall call{.operation = {}, .site = {}, .error = problem};
    call.attempt([&] {
      if (!rows.defined() || rows.dim() != 1 || rows.is_floating_point() || rows.numel() != given) {
        throw Error(fmt::format(
            "expected 1-D integer rows for {} predictions, got {}. Pass one index for each.", given,
            describe_tensor(rows)));
      }
      const at::Tensor host = rows.to(at::kCPU, at::kLong).contiguous();
      const auto batch = elements<std::int64_t>(host);
      for (const std::int64_t id : batch) {
        if (id < 0 || id >= num_samples) {
          throw Error(
              fmt::format("expected rows from 0 to {}, got {}. Pass indices into the data set.",
                          num_samples - 1, id));
        }
        id_hashes += hash_of_id(id);
      }
      count += given;
      if (given > 0) keep(batch, tensors, is_ragged);
      if (!file) ids.insert(ids.end(), batch.begin(), batch.end());
    });
    problem = call.error;
    if (problem.empty()) return;
    if (file) file->discard();
    throw_locally("Collector::append", problem);
  }

  void keep(std::span<const std::int64_t> batch, at::TensorList tensors, bool is_ragged) {
    std::int64_t more_bytes = 0;
    for (const at::Tensor& tensor : tensors) {
      require_form(tensor, is_ragged);
      more_bytes += tensor.numel() * tensor.element_size() + (is_ragged ? kTensorOverhead : 0);
    }
    charge(more_bytes);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      at::Tensor host = copy_to_host(tensors[i]);
      if (file) {
        is_ragged ? file->write_ragged(batch[i], host) : file->write(batch, host);
      } else {
        pieces.push_back(std::move(host));
      }
    }
  }

  void require_form(const at::Tensor& tensor, bool is_ragged) {
    CollectiveCall check{.operation = {}, .site = {}};
    if (!take_input(check, tensor, 1)) throw Error(check.error);
    if (tensor.dim() == 0)
      throw Error("expected a first dimension, got none. Add one with unsqueeze(0).");
    const RowForm own{tensor.scalar_type(), tensor.sizes().slice(1).vec(), is_ragged};
    if (form && own != *form) {
      throw Error(
          fmt::format("expected {}, as before, got {}. For rows of different lengths, append "
                      "a vector of tensors each time.",
                      form->describe(), own.describe()));
    }
    form = own;
  }

  /// Before the copy is made, since that may be what does not fit.
  void charge(std::int64_t more_bytes) {
    bytes += more_bytes;
    const double projected =
        static_cast<double>(bytes) / static_cast<double>(count) * static_cast<double>(num_samples);
    if (file || projected <= static_cast<double>(options.max_bytes)) return;
    throw Error(fmt::format(
        "the predictions for {} samples would take {:.3g} GB, judging by the first {}, and the "
        "budget is {:.3g} GB. Keep less (the argmax, not the logits), use a metric, which keeps "
        "only counts, stream to a file with the option `path`, or raise max_bytes.",
        num_samples, projected / 1e9, count, static_cast<double>(options.max_bytes) / 1e9));
  }

  /// Collective. Checks that each sample came once and in one form, and returns that form.
  RowForm check_complete(CollectiveCall call) {
    CheckedGroup& ranks = CheckedGroup::of(group);
    call.error = problem;
    call.header.count = count;
    call.header.first_rank = form ? ranks.rank() : CheckHeader::kNone;
    const CheckHeader outcome = ranks.check(call);
    std::uint64_t missing_hashes = -group.all_reduce(id_hashes, Reduce::sum, call.site);
    for (std::int64_t id = 0; id < num_samples; ++id) missing_hashes += hash_of_id(id);
    if (outcome.count != num_samples || missing_hashes != 0) {
      call.set_error(
          fmt::format("expected each of {} samples once, got {} rows{}. Take the rows from "
                      "evaluate or from a Sampler, which neither pad nor drop.",
                      num_samples, outcome.count,
                      outcome.count == num_samples ? " with repeats among them" : ""));
    }
    RowForm first = form.value_or(RowForm{at::kFloat, {}, false});
    // A rank that had no rows learns the form from the first that had.
    if (const int root = outcome.first_rank; root < ranks.size()) {
      const auto from_root = [&](auto value) { return group.broadcast(value, root, call.site); };
      first.dtype = static_cast<at::ScalarType>(from_root(static_cast<int>(first.dtype)));
      first.is_ragged = from_root(first.is_ragged);
      first.shape.resize(from_root(first.shape.size()));
      for (std::int64_t& extent : first.shape) extent = from_root(extent);
      if (form && first != *form) {
        call.set_error(
            fmt::format("found {}, where rank {} has {}. Append the same kind on every rank.",
                        form->describe(), ranks.members()[root], first.describe()));
      }
    }
    ranks.check(call);
    return first;
  }
};

Collector::Collector(std::int64_t num_samples, const Group& group, const CollectorOptions& options,
                     CallSite site)
    : state_(new State{group, num_samples, options}) {
  CheckedGroup& ranks = CheckedGroup::of(group);
  CollectiveCall call{.operation = "Collector", .site = std::move(site), .root = options.root};
  check_root(call, ranks.size());
  call.require_at_least("num_samples", num_samples, 0);
  require_same(
      ranks, call,
      {fmt::format("{} samples", num_samples), fmt::format("the path '{}'", options.path.string())},
      "Give every rank the size of the whole data set, and the same path.");
  if (!options.path.empty()) state_->file.emplace(ranks, call, options.path, num_samples);
}

Collector::Collector(Collector&&) noexcept = default;
Collector& Collector::operator=(Collector&&) noexcept = default;
Collector::~Collector() = default;

void Collector::append(const at::Tensor& rows, const at::Tensor& values) {
  if (is_filler()) return;
  const std::int64_t given = values.defined() && values.dim() > 0 ? values.size(0) : 0;
  state_->append(rows, given, values, /*is_ragged=*/false);
}

void Collector::append(const at::Tensor& rows, const std::vector<at::Tensor>& ragged) {
  if (is_filler()) return;
  state_->append(rows, std::ssize(ragged), ragged, /*is_ragged=*/true);
}

Collected Collector::finish(CallSite site) {
  State& state = *state_;
  const CollectiveCall call{.operation = "Collector::finish", .site = std::move(site)};
  const RowForm form = state.check_complete(call);
  state.problem = "the collector has finished. Make a new one for another pass.";
  if (state.file) {
    state.file->finish(call, form);
    state.file.reset();
    return {};
  }
  // The budget has been kept already, so the gather needs none of its own.
  const GatherOptions options{.root = state.options.root,
                              .to_host = true,
                              .max_bytes = std::numeric_limits<std::int64_t>::max()};
  std::vector<at::Tensor> pieces = std::exchange(state.pieces, {});
  if (form.is_ragged) return {{}, gather_by_id(state.group, state.ids, pieces, options, call.site)};
  const at::Tensor own = pieces.empty() ? at::Tensor() : at::cat(std::exchange(pieces, {}));
  return {gather_by_id(state.group, state.ids, own, options, call.site), {}};
}

}  // namespace lockstep
