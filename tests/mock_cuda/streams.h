#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

namespace mock {

/// Memory that some work on a stream touches.
struct Access {
  const void* begin;
  std::size_t bytes;
  bool writes;

  [[nodiscard]] const void* end() const { return static_cast<const char*>(begin) + bytes; }
};

/// A place in a stream.
struct Position {
  int stream = -1;
  std::uint64_t tick = 0;
};

/// Has the stream's thread run `work`, and complains of accesses that race with another stream's.
Position enqueue(cudaStream_t handle, const std::string& what, const std::vector<Access>& accesses,
                 std::function<void()> work);

bool host_has_waited_for(Position position);

/// Lets the streams finish, for a second at most.
void drain();

}  // namespace mock
