#include <unistd.h>

#include <csignal>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <lockstep/long_wait.h>
#include <lockstep/stop_signal.h>

#include "python/src/bindings.h"
#include "python/src/open_world.h"

namespace lockstep::python {
namespace {

OpenWorld make_world(
    const std::optional<std::tuple<c10::intrusive_ptr<c10d::Store>, int, int>>& given,
    std::optional<Seconds> timeout, WorldOptions options, CallSite site) {
  if (timeout) options.timeout = in_milliseconds(*timeout);
  const py::gil_scoped_release no_gil;
  if (!given) return OpenWorld(std::make_shared<World>(options, std::move(site)));
  const auto& [store, rank, size] = *given;
  return OpenWorld(std::make_shared<World>(store, rank, size, options, std::move(site)));
}

/// For a loader's worker. A scheduler or a terminal signals every process of a job, and a rank
/// whose workers have died cannot go on to its last checkpoint.
void stop_only_for(pid_t parent) {
  static pid_t rank = 0;
  rank = parent;
  struct sigaction action{};
  action.sa_sigaction = [](int /*number*/, siginfo_t* info, void* /*context*/) {
    if (info->si_pid == rank || info->si_pid == getppid()) _exit(0);
  };
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int number : {SIGTERM, SIGINT}) sigaction(number, &action, nullptr);
}

}  // namespace

void bind_world(py::module_& module) {
  module.def("stop_only_for", stop_only_for);
  bind_class<OpenWorld>(module, "World")
      .def(py::init(&make_world))
      .def("group", [](const OpenWorld& world) -> Group { return *world.get(); })
      .def("nodes",
           [](const OpenWorld& world) {
             return std::pair(world.get()->node_index(), world.get()->node_count());
           })
      .def("seed_per_rank",
           [](const OpenWorld& world, std::uint64_t seed) { world.get()->seed_per_rank(seed); })
      .def(
          "profile",
          [](const OpenWorld& world, CallSite site) {
            return world.get()->profile(std::move(site));
          },
          WithoutGil())
      .def("share", [](const OpenWorld& world) { return OpenWorld(world.get()); })
      .def("close", &OpenWorld::close, WithoutGil());

  // A `with` block ends each of these by dropping the only reference to it.
  bind_class<LongWait>(module, "LongWait").def(py::init([](const Group& group, Seconds limit) {
    return std::make_unique<LongWait>(group, in_milliseconds(limit));
  }));
  bind_class<StopSignal>(module, "StopSignal")
      .def(py::init<const Group&>())
      .def("requested", &StopSignal::requested, WithoutGil());
}

}  // namespace lockstep::python
