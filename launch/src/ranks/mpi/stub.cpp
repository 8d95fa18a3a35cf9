#include "launch/src/ranks/mpi/peer.h"

namespace lockstep::launch {

std::function<at::Tensor()> by_plain_mpi(std::string_view /*op*/, const at::Tensor& /*data*/,
                                         int /*ranks*/, int /*part*/) {
  return nullptr;
}

}  // namespace lockstep::launch
