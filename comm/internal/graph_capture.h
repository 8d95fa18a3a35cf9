#pragma once

#include <string>

#include <c10/core/Device.h>

// A replay of a CUDA graph repeats a collective's kernels, but not its check, its deadline or its
// place in the order of launches. So Lockstep refuses calls while a graph is being captured.

namespace lockstep::detail {

/// Whether the current stream of `device` is capturing a graph.
bool is_capturing(c10::Device device);

/// For a thread of Lockstep's own. By default, CUDA ends another thread's capture with an error
/// when this one queries an event.
void ignore_other_threads_captures();

/// The error for a call that is made during a capture; empty if there is none.
inline std::string problem_with_capture(c10::Device device) {
  if (!is_capturing(device)) return {};
  return "it cannot be captured in a CUDA graph, whose replays no rank could check. Make the call "
         "outside the graph.";
}

}  // namespace lockstep::detail
