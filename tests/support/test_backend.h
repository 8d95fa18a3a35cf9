#pragma once

#include <string>
#include <vector>

#include "comm/src/device/platform.h"

// A c10d back end for the test device. It moves data with MPI, on a thread of its own, and keeps
// NCCL's rules: no host or strided tensors, no bool, int16 or complex, and a minimum that drops
// NaN. Results appear only when their work is waited for, so a missing wait gives wrong values.

namespace lockstep::testing {

enum class LinkFault { none, fails_to_start, hangs, delivers_zeros, times_out, throws };

/// From now on, this rank's back ends go wrong in this way.
void set_link_fault(LinkFault kind);

/// The calls that this rank's back ends got since the last time, in order, such as
/// "allreduce Float[120] in 4".
std::vector<std::string> take_link_log();

c10::intrusive_ptr<c10d::Backend> connect_test_backend(c10d::Store& store,
                                                       const detail::BackendSpec& spec);

}  // namespace lockstep::testing
