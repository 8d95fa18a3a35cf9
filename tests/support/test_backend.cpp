#include "tests/support/test_backend.h"

#include <atomic>
#include <mutex>
#include <thread>

#include <fmt/format.h>
#include <mpi.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/src/worker.h"
#include "tests/support/test_device.h"

namespace lockstep::testing {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

std::atomic<LinkFault> fault = LinkFault::none;
std::mutex log_mutex;
std::vector<std::string> call_log;

void check_as_nccl_does(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone(), "Tensors must be on the device");
  TORCH_CHECK(tensor.is_contiguous(), "Tensors must be contiguous");
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(dtype == at::kByte || dtype == at::kChar || dtype == at::kInt || dtype == at::kLong ||
                  at::isFloatingType(dtype),
              "Unsupported data type ", dtype);
}

at::Tensor reduce_rows(const at::Tensor& rows, const c10d::ReduceOp& op) {
  at::Tensor result = rows[0];
  for (std::int64_t rank = 1; rank < rows.size(0); ++rank) {
    result = op == c10d::ReduceOp::MIN       ? at::fmin(result, rows[rank])
             : op == c10d::ReduceOp::MAX     ? at::fmax(result, rows[rank])
             : op == c10d::ReduceOp::PRODUCT ? result * rows[rank]
                                             : result + rows[rank];
  }
  return result;
}

class Work final : public c10d::Work {
 public:
  Work(std::shared_future<void> moved, std::function<void()> publish)
      : moved_(std::move(moved)), publish_(std::move(publish)) {}

  bool isCompleted() override {
    return moved_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    moved_.get();
    if (publish_) std::exchange(publish_, nullptr)();
    return true;
  }

 private:
  std::shared_future<void> moved_;
  std::function<void()> publish_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(const detail::BackendSpec& spec, MPI_Comm comm)
      : c10d::Backend(spec.rank, static_cast<int>(spec.members.size())), comm_(comm) {}

  c10d::ErrorType getError() override {
    return fault == LinkFault::times_out ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::SUCCESS;
  }

  WorkPtr broadcast(Tensors& data, const c10d::BroadcastOptions& options) override {
    return enqueue("broadcast", data, data,
                   [root = options.rootRank](auto& all) { return all[root]; });
  }

  WorkPtr allreduce(Tensors& data, const c10d::AllreduceOptions& options) override {
    return enqueue("allreduce", data, data,
                   [op = options.reduceOp](auto& all) { return reduce_rows(all, op); });
  }

  WorkPtr reduce(Tensors& data, const c10d::ReduceOptions& options) override {
    return enqueue("reduce", data, rank_ == options.rootRank ? data : Tensors{},
                   [op = options.reduceOp](auto& all) { return reduce_rows(all, op); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return enqueue("reduce_scatter", {input}, {output}, [this, op = options.reduceOp](auto& all) {
      return reduce_rows(all, op).chunk(size_)[rank_];
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& /*options*/) override {
    return enqueue("allgather", {input}, {output}, [](auto& all) { return all; });
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    TORCH_CHECK(outputs.size() == (rank_ == options.rootRank ? 1 : 0), "Only the root has outputs");
    return enqueue("gather", inputs, outputs.empty() ? Tensors{} : outputs.front(),
                   [](auto& all) { return all; });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    TORCH_CHECK(inputs.size() == (rank_ == options.rootRank ? 1 : 0), "Only the root has inputs");
    return enqueue(
        "scatter", inputs.empty() ? Tensors(size_, outputs.front()) : inputs.front(), outputs,
        [this, root = options.rootRank](auto& all) { return all[root].chunk(size_)[rank_]; });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& /*out*/,
                        std::vector<std::int64_t>& /*in*/,
                        const c10d::AllToAllOptions& /*options*/) override {
    return enqueue("alltoall", {input}, {output},
                   [this](auto& all) { return all.chunk(size_, 1)[rank_]; });
  }

 private:
  /// Gathers every rank's inputs as the rows of a matrix, from which `select` makes the outputs.
  WorkPtr enqueue(std::string_view name, const Tensors& inputs, const Tensors& outputs,
                  std::function<at::Tensor(const at::Tensor&)> select) {
    TORCH_CHECK(fault != LinkFault::throws, "unhandled system error");
    Tensors flat;
    for (const at::Tensor& input : inputs) flat.push_back(host_alias(input).view(-1));
    std::ranges::for_each(inputs, check_as_nccl_does);
    std::ranges::for_each(outputs, check_as_nccl_does);
    const at::Tensor sent = at::cat(flat);
    const at::Tensor all = sent.new_empty({size_, sent.numel()});
    {
      const std::scoped_lock lock(log_mutex);
      call_log.push_back(fmt::format("{} {}[{}] in {}", name, c10::toString(sent.scalar_type()),
                                     sent.numel(), size_));
    }

    auto moved = stream_.submit([this, sent, all] { all_gather(all, sent); });
    return c10::make_intrusive<Work>(std::move(moved), [all, outputs, select = std::move(select)] {
      if (outputs.empty()) return;
      const Tensors results = select(all).reshape(-1).chunk(std::ssize(outputs));
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        const at::Tensor target = host_alias(outputs[i]).view(-1);
        TORCH_CHECK(target.numel() == results[i].numel(), "The output has the wrong size");
        fault == LinkFault::delivers_zeros ? target.zero_() : target.copy_(results[i]);
      }
    });
  }

  void all_gather(const at::Tensor& all, const at::Tensor& sent) const {
    const auto bytes = static_cast<int>(sent.nbytes());
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(sent.data_ptr(), bytes, MPI_BYTE, all.data_ptr(), bytes, MPI_BYTE, comm_,
                   &request);
    for (int done = 0; done == 0; std::this_thread::yield()) {
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
  }

  MPI_Comm comm_;
  detail::Worker stream_;
};

}  // namespace

void set_link_fault(LinkFault kind) {
  fault = kind;
}

std::vector<std::string> take_link_log() {
  const std::scoped_lock lock(log_mutex);
  return std::exchange(call_log, {});
}

c10::intrusive_ptr<c10d::Backend> connect_test_backend(c10d::Store& store,
                                                       const detail::BackendSpec& spec) {
  TORCH_CHECK(fault != LinkFault::fails_to_start, "unhandled cuda error");
  while (fault == LinkFault::hangs) std::this_thread::sleep_for(std::chrono::hours(1));

  // Like NCCL, the ranks find each other through what the first one puts in the store.
  if (spec.rank == 0) store.set("tag", std::to_string(spec.members.front()));
  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group members = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &everyone);
  MPI_Group_incl(everyone, static_cast<int>(spec.members.size()), spec.members.data(), &members);
  MPI_Comm_create_group(MPI_COMM_WORLD, members, std::stoi(store.get_to_str("tag")), &comm);
  MPI_Group_free(&members);
  MPI_Group_free(&everyone);
  return c10::make_intrusive<Backend>(spec, comm);
}

}  // namespace lockstep::testing
