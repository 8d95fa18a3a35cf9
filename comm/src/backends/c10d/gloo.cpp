#include "comm/src/backends/c10d/gloo.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/internal/errors.h"
#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/backends/c10d/relayed_store.h"
#include "comm/src/backends/reduction.h"
#include "comm/src/backends/run_detached.h"

namespace lockstep::detail {
namespace {

/// A Gloo back end with at most one call under way, whose failure breaks the group. A check is one
/// such call, which gathers the headers.
class GlooLink final : public ControlChannel {
 public:
  GlooLink(c10::intrusive_ptr<c10d::Backend> backend, Waiter& waiter)
      : backend_(std::move(backend)), waiter_(waiter) {}
  ~GlooLink() override {
    // Gloo cannot cancel a call, and its destructor would wait for it.
    if (work_ && !work_->isCompleted()) std::ignore = backend_.release();
  }

  [[nodiscard]] const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    *static_cast<CheckHeader*>(own_.data_ptr()) = header;
    work_ = backend_->_allgather_base(all_, own_);
  }

  std::optional<CheckHeader> poll() override {
    if (!has_ended()) return std::nullopt;
    CheckHeader merged;
    for (const CheckHeader& header :
         std::span(static_cast<const CheckHeader*>(all_.const_data_ptr()), backend_->getSize()))
      merged.merge(header);
    return merged;
  }

  void complete(c10::intrusive_ptr<c10d::Work> work) {
    work_ = std::move(work);
    waiter_.wait(Waiter::For::data, [this] { return has_ended(); });
  }

 private:
  bool has_ended() {
    if (!work_->isCompleted()) return false;
    try {
      work_->wait();
    } catch (const std::exception& error) {
      waiter_.fail(Error::Kind::backend,
                   fmt::format("Gloo lost a rank on another machine ({}). That rank's own output "
                               "says why, unless the network has failed.",
                               summary_of(error)));
    }
    return true;
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::intrusive_ptr<c10d::Work> work_;
  Waiter& waiter_;
  at::Tensor own_ = at::empty({sizeof(CheckHeader)}, at::kByte);
  at::Tensor all_ = at::empty({backend_->getSize() * own_.numel()}, at::kByte);
};

class GlooBackend final : public C10dBackend {
 public:
  GlooBackend(std::shared_ptr<GlooLink> link, const Bootstrap& ranks)
      : C10dBackend(link->backend(), ranks), link_(std::move(link)) {}

  [[nodiscard]] std::string_view name() const override { return "Gloo"; }

  void all_reduce(const at::Tensor& data, Reduce op) override {
    if (offers(data.scalar_type(), op)) return C10dBackend::all_reduce(data, op);
    const at::Tensor parts = data.new_empty({ranks().size(), data.numel()});
    all_gather(parts, data);
    Sources sources;
    for (const at::Tensor& part : parts.unbind()) sources.push_back(bytes_of(part));
    reduce_buffers({bytes_of(data)}, sources, data.nbytes(), data.scalar_type(), op);
  }

  /// Gloo's own overwrites the other ranks' tensors.
  void reduce(const at::Tensor& data, Reduce op, int root) override {
    all_reduce(ranks().rank() == root ? data : data.clone(), op);
  }

  /// Gloo's own does the same, but cannot be polled.
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override {
    const at::Tensor reduced = parts.clone();
    all_reduce(reduced, op);
    part.copy_(reduced.view({ranks().size(), -1})[ranks().rank()].view_as(part));
  }

 private:
  void complete(const c10::intrusive_ptr<c10d::Work>& work) override { link_->complete(work); }

  std::shared_ptr<GlooLink> link_;
};

}  // namespace

HostBackends connect_by_gloo(const Bootstrap& ranks, const Bootstrap& /*node*/,
                             const std::shared_ptr<ShmChannel>& /*channel*/, Waiter& waiter) {
  const auto store =
      c10::make_intrusive<RelayedStore>(ranks.subgroup("gloo", [](int /*rank*/) { return true; }));
  auto connected = run_detached(at::kCPU, [store, rank = ranks.rank(), size = ranks.size()] {
    return make_gloo(store, rank, size);
  });
  waiter.wait(Waiter::For::data, [&] {
    store->poll();
    return connected.wait_for(Duration::zero()) == std::future_status::ready;
  });
  std::shared_ptr<GlooLink> link;
  try {
    link = std::make_shared<GlooLink>(connected.get(), waiter);
  } catch (const std::exception& error) {
    waiter.break_group(
        {Error::Kind::backend,
         {ranks.world_rank()},
         "the setting up of a group",
         fmt::format("Gloo could not connect the machines ({}). Set GLOO_SOCKET_IFNAME "
                     "to the network interface through which they reach each other.",
                     summary_of(error))});
  }
  return {link, std::make_unique<GlooBackend>(link, ranks)};
}

}  // namespace lockstep::detail
