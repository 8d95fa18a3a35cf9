#pragma once

#include <cstddef>
#include <string>
#include <vector>

// The machine's GPUs, which the mocks of CUDA and NVML both describe.

namespace mock {

inline constexpr int kMostGpus = 8;

struct Card {
  std::string name;
  /// As NVML numbers it.
  int brand;
  /// The major number of its compute capability.
  int generation;
  bool claims_p2p = false;
  bool has_nvlink = false;
  /// NVML hangs on it.
  bool is_wedged = false;
};

/// The cards that MOCK_CUDA_GPUS lists or counts.
std::vector<Card> cards();

/// Its first byte is the card's position, and the others are zero.
std::string uuid_of(std::size_t card);

/// What each process may allocate on each card.
std::size_t capacity();

}  // namespace mock
