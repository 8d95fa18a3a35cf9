#pragma once

#include <cstdint>
#include <string>

// The counters, the trace and the complaints.

namespace mock {

/// `detail` is what the trace shows.
void count(const char* counter, std::int64_t amount = 1, const std::string& detail = "");
void count_peak(const char* counter, std::int64_t value);
/// Keeps a call for `mock_cuda_take_nccl_calls`.
void note_nccl_call(const std::string& call);

/// Reports something that a GPU would get wrong or refuse, or that the mock cannot do.
void complain(const std::string& text);

/// Prints the counts. A process that was about to succeed fails if there were complaints.
void finish_report(int exit_status);

}  // namespace mock

// What tests look up in their own process. See tests/support/gpu_counts.h.
extern "C" {
std::int64_t mock_cuda_count(const char* counter);
/// A line for each call since the last time. Valid until the next.
const char* mock_cuda_take_nccl_calls();
}
