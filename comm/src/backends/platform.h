#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <c10/core/Stream.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace lockstep::detail {

class Bootstrap;

/// What Lockstep needs from the machine and from LibTorch's build. The base class is a build with
/// no accelerator. CUDA overrides it, and so do the tests that pretend several nodes.
class Platform {
 public:
  virtual ~Platform() = default;

  /// Whether this build could use a GPU, were there one.
  [[nodiscard]] virtual bool supports_devices() const { return false; }
  /// The UUIDs of the devices that this process may use, in LibTorch's order.
  [[nodiscard]] virtual std::vector<std::string> device_uuids() const { return {}; }
  /// The CUDA Toolkit that this build was made with.
  [[nodiscard]] virtual std::string toolkit_version() const { return "none"; }
  /// The model of a device, such as "NVIDIA GeForce RTX 4090".
  [[nodiscard]] virtual std::string device_name(c10::Device /*device*/) const { return {}; }
  /// Makes a device the current one.
  virtual c10::Device activate(int /*index*/) { return c10::kCPU; }
  /// Collective. A connected back end for a group's device tensors.
  virtual c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store,
                                                    c10::Device device, const Bootstrap& ranks);

  /// Ranks on one machine count as one node if they have the same partition.
  [[nodiscard]] virtual int partition_of(int /*rank*/) const { return 0; }
  [[nodiscard]] virtual bool may_share_memory() const { return true; }

  /// Makes the calls that `enqueue` gives one back end in a single launch.
  virtual void launch_together(const std::function<void()>& enqueue) const { enqueue(); }

  /// Pins host memory for as long as the result lives, which is its address for the next two.
  [[nodiscard]] virtual std::shared_ptr<std::byte> pin(std::span<std::byte> memory) const;
  /// Has `stream` write a 32-bit counter, after its work so far.
  virtual void write_counter(c10::Stream /*stream*/, std::byte* /*counter*/,
                             std::uint32_t /*value*/) const {}
  /// Has `stream` wait until a counter has reached `value`. Counters may wrap around.
  virtual void await_counter(c10::Stream /*stream*/, std::byte* /*counter*/,
                             std::uint32_t /*value*/) const {}
};

/// Starts as this build's platform, and a test may replace it before the first `World`. A platform
/// is never destroyed, since back ends close during `exit`.
Platform*& current_platform();

}  // namespace lockstep::detail
