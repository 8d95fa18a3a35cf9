#pragma once

#include <atomic>
#include <string>
#include <vector>

#include <nccl.h>

/// A communicator between local processes, over Unix sockets.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  /// One for each rank.
  using Messages = std::vector<std::string>;

  ncclComm(std::string id, int size, int rank);

  /// Collective. Blocks until every rank has come, as NCCL does.
  ncclResult_t connect();

  /// Fills `in`, whose messages have their sizes already. Like a kernel, it is stuck until the
  /// peers come. False if the communicator was aborted.
  bool exchange(const Messages& out, Messages& in);
  /// Every rank's `own`, which must be of one length.
  Messages all_gather(const std::string& own);

  /// Returns once that many calls have finished, or the communicator has been aborted.
  void wait_for_calls(int count) const;

  /// Whether MOCK_NCCL_FAULT, which is KIND[:RANK[:CALL]], asks for this kind now.
  [[nodiscard]] bool has_fault(const std::string& kind) const;

  /// Of all the communicators of this process.
  static inline std::atomic<int> calls = 0;

  std::string id;
  int size;
  int rank;
  int device;
  std::vector<int> sockets;
  int splits = 0;
  /// NCCL runs a communicator's calls in the order of their launches, whatever their streams.
  std::atomic<int> launched = 0;
  std::atomic<int> finished = 0;
  std::atomic<bool> closed = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};
