#include "python/src/bindings.h"

#include "python/src/c10d/backend.h"
#include "python/src/open_world.h"

namespace lockstep::python {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// For a job that c10d has started. Its ranks end apart, and its program chooses the current GPU.
void adapt_to_c10d(const OpenWorld& world, at::DeviceIndex current_gpu) {
  detail::Diagnostics& job = detail::GroupAccess::state(*world.get()).job().diagnostics;
  job.hang_detector.ranks_end_apart = true;
  job.timeouts.remedy = "the timeout of init_process_group or new_group";
  if (const at::DeviceType type = world.get()->device().type(); type != at::kCPU)
    c10::impl::VirtualGuardImpl(type).uncheckedSetDevice({type, current_gpu});
}

BackendPtr make_backend(const OpenWorld& world, const std::string& name,
                        const std::vector<int>& ranks, Seconds timeout, bool has_jobs_timeout,
                        CallSite site) {
  const auto rank = std::ranges::find(ranks, world.get()->rank()) - ranks.begin();
  const std::chrono::milliseconds limit = in_milliseconds(timeout);
  auto scheduler = std::make_unique<Scheduler>(
      world.get(), name, ranks, has_jobs_timeout ? std::nullopt : std::optional(limit),
      std::move(site));
  return c10::make_intrusive<Backend>(rank, ranks.size(), std::move(scheduler), limit);
}

}  // namespace

void bind_backend(py::module_& module) {
  // c10d calls this on the ranks outside a new group, since NCCL needs those for a split.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("perform_nocolor_split", [](const Backend& /*parent*/, at::Device /*device*/) {});
  module.def("adapt_to_c10d", adapt_to_c10d);
  module.def("make_backend", make_backend, WithoutGil());
  module.def("job_of", [](const BackendPtr& backend) -> std::optional<OpenWorld> {
    std::shared_ptr<World> job = dynamic_cast<Backend&>(*backend).scheduler().job();
    if (!job) return std::nullopt;
    return OpenWorld(std::move(job));
  });
  module.def("is_open", [](const BackendPtr& backend) {
    return dynamic_cast<Backend&>(*backend).scheduler().job() != nullptr;
  });
  module.def("close_backend", [](const BackendPtr& backend, bool finishes) {
    dynamic_cast<Backend&>(*backend).close(finishes);
  });
}

}  // namespace lockstep::python
