#include <cmath>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <lockstep/long_wait.h>
#include <lockstep/stop_signal.h>
#include <lockstep/world.h>

#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

using Seconds = std::chrono::duration<double>;

std::chrono::milliseconds in_milliseconds(Seconds time) {
  constexpr double kLongest = 1e9;
  return std::chrono::ceil<std::chrono::milliseconds>(
      Seconds(std::fmax(-kLongest, std::fmin(time.count(), kLongest))));
}

/// Something that Python ends at a moment of its choice, as at the end of a `with` block.
template <class Object>
struct Closable {
  std::unique_ptr<Object> object;

  void close() { object.reset(); }
};

/// Garbage collection must not end a `World`: only the process's exit status says whether the
/// other ranks are to be waited for.
struct OpenWorld : Closable<World> {
  OpenWorld(const OpenWorld&) = delete;
  OpenWorld& operator=(const OpenWorld&) = delete;
  ~OpenWorld() { std::ignore = object.release(); }

  OpenWorld(const std::optional<std::tuple<c10::intrusive_ptr<c10d::Store>, int, int>>& given,
            std::optional<Seconds> timeout, std::optional<int> threads, bool share_gpus,
            CallSite site) {
    WorldOptions options{.threads = threads, .share_gpus = share_gpus};
    if (timeout) options.timeout = in_milliseconds(*timeout);
    const py::gil_scoped_release no_gil;
    object = given ? std::make_unique<World>(std::get<0>(*given), std::get<1>(*given),
                                             std::get<2>(*given), options, std::move(site))
                   : std::make_unique<World>(options, std::move(site));
  }
};

}  // namespace

void bind_world(py::module_& module) {
  bind_class<OpenWorld>(module, "World")
      .def(py::init<const std::optional<std::tuple<c10::intrusive_ptr<c10d::Store>, int, int>>&,
                    std::optional<Seconds>, std::optional<int>, bool, CallSite>())
      .def("group", [](const OpenWorld& world) -> Group { return *world.object; })
      .def("nodes",
           [](const OpenWorld& world) {
             return std::pair(world.object->node_index(), world.object->node_count());
           })
      .def("seed_per_rank",
           [](const OpenWorld& world, std::uint64_t seed) { world.object->seed_per_rank(seed); })
      .def("close", &OpenWorld::close, WithoutGil());

  bind_class<Closable<LongWait>>(module, "LongWait")
      .def(py::init([](const Group& group, Seconds limit) {
        return Closable<LongWait>{std::make_unique<LongWait>(group, in_milliseconds(limit))};
      }))
      .def("close", &Closable<LongWait>::close, WithoutGil());

  bind_class<Closable<StopSignal>>(module, "StopSignal")
      .def(py::init([](const Group& group) {
        return Closable<StopSignal>{std::make_unique<StopSignal>(group)};
      }))
      .def(
          "requested",
          [](const Closable<StopSignal>& stop, CallSite site) {
            return stop.object->requested(std::move(site));
          },
          WithoutGil())
      .def("close", &Closable<StopSignal>::close, WithoutGil());
}

}  // namespace lockstep::python
