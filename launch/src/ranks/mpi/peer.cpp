#include "launch/src/ranks/mpi/peer.h"

#include <ATen/ops/empty.h>
#include <mpi.h>

namespace lockstep::launch {

std::function<at::Tensor()> by_plain_mpi(std::string_view op, const at::Tensor& data, int ranks,
                                         int part) {
  int is_started = 0;
  MPI_Initialized(&is_started);
  if (is_started == 0) return nullptr;
  void* const own = data.data_ptr();
  if (op == "all_reduce")
    return [=] {
      return MPI_Allreduce(MPI_IN_PLACE, own, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD), data;
    };
  if (op == "broadcast")
    return [=] { return MPI_Bcast(own, part, MPI_FLOAT, 0, MPI_COMM_WORLD), data; };
  if (op == "all_gather") {
    return [=, result = at::empty({ranks, part})] {
      return MPI_Allgather(data.data_ptr(), part, MPI_FLOAT, result.data_ptr(), part, MPI_FLOAT,
                           MPI_COMM_WORLD),
             result;
    };
  }
  return [=, result = at::empty({part})] {
    return MPI_Reduce_scatter_block(data.data_ptr(), result.data_ptr(), part, MPI_FLOAT, MPI_SUM,
                                    MPI_COMM_WORLD),
           result;
  };
}

}  // namespace lockstep::launch
