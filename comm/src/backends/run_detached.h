#pragma once

#include <chrono>
#include <future>
#include <thread>

#include "comm/internal/streams.h"

namespace lockstep::detail {

/// How long an abort is waited for.
inline constexpr std::chrono::seconds kLongestAbort(3);

/// NCCL's start and its abort can block for good, so each gets a thread that can be left behind.
template <class Task>
auto run_detached(c10::Device device, Task task) {
  std::packaged_task packaged([device, task = std::move(task)] {
    use_on_this_thread(device);
    return task();
  });
  auto result = packaged.get_future();
  std::thread(std::move(packaged)).detach();
  return result;
}

}  // namespace lockstep::detail
