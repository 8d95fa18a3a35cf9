#pragma once

#include <memory>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "comm/src/backends/backend.h"
#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// Collectives on device tensors. Each is enqueued on the current stream, and none waits for the
/// device. Only `WorkQueue::launch` may call them.
class DeviceBackend : public Backend, public std::enable_shared_from_this<DeviceBackend> {
 public:
  explicit DeviceBackend(Bootstrap ranks) : ranks_(std::move(ranks)) {}

  [[nodiscard]] const Bootstrap& ranks() const { return ranks_; }

  /// As a sum by `all_reduce`, but half and bfloat16 travel as they are.
  virtual void sum(const at::Tensor& data) = 0;
  /// As `sum` of each tensor, but of a tensor's equal parts only this rank's gets the sum.
  virtual void sum_parts(const std::vector<at::Tensor>& tensors) = 0;

  /// Does not wait.
  [[nodiscard]] virtual bool has_failed() const = 0;
  /// Whether it may be destroyed once its work has ended, whatever the other ranks do.
  [[nodiscard]] virtual bool ends_alone() const = 0;
  /// Before any of the job's back ends is cancelled, since that can free the others' work to run on
  /// wrong data. It keeps the other ranks from taking such data for a result.
  virtual void warn_peers() {}
  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  virtual void close(bool together) = 0;
  /// After `close`, once no other thread uses it.
  virtual void release() = 0;

  /// The message for an error, with the remedy.
  [[nodiscard]] std::string describe_failure(std::string_view cause) const {
    return fmt::format("{} failed: {}\nRun `lockstep doctor` to test the GPUs' link.", name(),
                       cause);
  }

 protected:
  Bootstrap ranks_;
};

}  // namespace lockstep::detail
