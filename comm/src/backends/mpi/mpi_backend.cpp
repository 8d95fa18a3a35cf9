#include "comm/src/backends/mpi/mpi_backend.h"

#include <algorithm>
#include <array>
#include <vector>

#include <ATen/ops/empty.h>

#include "comm/internal/tensors.h"
#include "comm/src/backends/reduction.h"

namespace lockstep::detail {
namespace {

/// Also bounds the temporary memory of a call.
constexpr std::int64_t kChunkBytes = 16 << 20;

struct TypePair {
  at::ScalarType dtype;
  MPI_Datatype mpi;
};

const std::array<TypePair, 13>& type_pairs() {
  static const std::array<TypePair, 13> pairs{{
      {at::kFloat, MPI_FLOAT},
      {at::kDouble, MPI_DOUBLE},
      {at::kBool, MPI_CXX_BOOL},
      {at::kByte, MPI_UINT8_T},
      {at::kChar, MPI_INT8_T},
      {at::kShort, MPI_INT16_T},
      {at::kInt, MPI_INT32_T},
      {at::kLong, MPI_INT64_T},
      {at::kUInt16, MPI_UINT16_T},
      {at::kUInt32, MPI_UINT32_T},
      {at::kUInt64, MPI_UINT64_T},
      {at::kComplexFloat, MPI_CXX_FLOAT_COMPLEX},
      {at::kComplexDouble, MPI_CXX_DOUBLE_COMPLEX},
  }};
  return pairs;
}

MPI_Datatype mpi_type_of(const at::Tensor& tensor) {
  return std::ranges::find(type_pairs(), tensor.scalar_type(), &TypePair::dtype)->mpi;
}

template <Reduce Op>
void combine(void* from, void* into, int* count, MPI_Datatype* type) {
  const at::ScalarType dtype = std::ranges::find(type_pairs(), *type, &TypePair::mpi)->dtype;
  auto* const target = static_cast<std::byte*>(into);
  reduce_buffers({target}, {static_cast<std::byte*>(from), target},
                 *count * c10::elementSize(dtype), dtype, Op);
}

template <Reduce Op>
MPI_Op registered_op() {
  static MPI_Op op = [] {
    MPI_Op created = MPI_OP_NULL;
    check_mpi(MPI_Op_create(combine<Op>, /*commute=*/1, &created), "MPI_Op_create");
    return created;
  }();
  return op;
}

MPI_Op mpi_op_of(Reduce op) {
  if (op == Reduce::min) return registered_op<Reduce::min>();
  if (op == Reduce::max) return registered_op<Reduce::max>();
  if (op == Reduce::product) return registered_op<Reduce::product>();
  return registered_op<Reduce::sum>();
}

int count_of(const at::Tensor& chunk) {
  return static_cast<int>(chunk.numel());
}

/// Views `data` as `rows` rows and cuts it into columns, of which `ranks` rows fit in a chunk.
std::vector<at::Tensor> chunks_of(const at::Tensor& data, int rows = 1, int ranks = 1) {
  const std::int64_t columns = kChunkBytes / data.element_size() / ranks;
  return data.view({rows, -1}).split(std::max<std::int64_t>(columns, 1), 1);
}

/// `chunk` itself where it needs neither widening nor packing.
at::Tensor widened(const at::Tensor& chunk) {
  return chunk.to(accumulation_type(chunk.scalar_type())).contiguous();
}

/// Null stays null, for the ranks that lack a buffer.
std::byte* advanced(const at::Tensor& tensor, std::size_t offset) {
  return tensor.defined() ? bytes_of(tensor) + offset : nullptr;
}

}  // namespace

template <class Start>
void MpiBackend::complete(const char* call, std::initializer_list<at::Tensor> buffers,
                          Start start) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(start(&request), call);
  try {
    waiter_.wait(Waiter::For::data, [&] {
      int done = 0;
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), call);
      return done != 0;
    });
  } catch (...) {
    // A collective cannot be cancelled, and MPI may yet write to its buffers: never free them.
    std::ignore = new std::vector<at::Tensor>(buffers);
    throw;
  }
}

template <class Start>
void MpiBackend::move_parts(const char* call, std::size_t part_bytes,
                            std::initializer_list<at::Tensor> buffers, Start start) {
  for (std::size_t offset = 0; offset < part_bytes; offset += kChunkBytes) {
    const auto count = static_cast<int>(std::min<std::size_t>(kChunkBytes, part_bytes - offset));
    MPI_Datatype run = MPI_DATATYPE_NULL;
    MPI_Datatype strided = MPI_DATATYPE_NULL;
    check_mpi(MPI_Type_contiguous(count, MPI_BYTE, &run), "MPI_Type_contiguous");
    check_mpi(MPI_Type_create_resized(run, 0, static_cast<MPI_Aint>(part_bytes), &strided),
              "MPI_Type_create_resized");
    check_mpi(MPI_Type_commit(&strided), "MPI_Type_commit");
    complete(call, buffers,
             [&](MPI_Request* request) { return start(offset, count, strided, request); });
    MPI_Type_free(&strided);
    MPI_Type_free(&run);
  }
}

void MpiBackend::store(const at::Tensor& result, const at::Tensor& accumulated, Reduce op) const {
  if (op == Reduce::mean) accumulated.div_(comm_->size());
  if (!accumulated.is_same(result)) result.copy_(accumulated);
}

void MpiBackend::broadcast(const at::Tensor& data, int root) {
  move_parts("MPI_Ibcast", data.nbytes(), {data},
             [&](std::size_t offset, int count, MPI_Datatype, MPI_Request* request) {
               return MPI_Ibcast(advanced(data, offset), count, MPI_BYTE, root, comm_->get(),
                                 request);
             });
}

void MpiBackend::all_reduce(const at::Tensor& data, Reduce op) {
  for (const at::Tensor& chunk : chunks_of(data)) {
    const at::Tensor wide = widened(chunk);
    all_reduce_chunk(wide, undivided(op));
    store(chunk, wide, op);
  }
}

void MpiBackend::all_reduce_chunk(const at::Tensor& chunk, Reduce op) {
  complete("MPI_Iallreduce", {chunk}, [&](MPI_Request* request) {
    return MPI_Iallreduce(MPI_IN_PLACE, chunk.data_ptr(), count_of(chunk), mpi_type_of(chunk),
                          mpi_op_of(op), comm_->get(), request);
  });
}

void MpiBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  const bool is_root = comm_->rank() == root;
  for (const at::Tensor& chunk : chunks_of(data)) {
    const at::Tensor sent = widened(chunk);
    const at::Tensor result = is_root ? at::empty(sent.sizes(), sent.options()) : at::Tensor();
    complete("MPI_Ireduce", {sent, result}, [&](MPI_Request* request) {
      return MPI_Ireduce(sent.data_ptr(), bytes_of(result), count_of(sent), mpi_type_of(sent),
                         mpi_op_of(op), root, comm_->get(), request);
    });
    if (is_root) store(chunk, result, op);
  }
}

void MpiBackend::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  const std::vector<at::Tensor> inputs = chunks_of(parts, comm_->size(), comm_->size());
  const std::vector<at::Tensor> outputs = chunks_of(part, 1, comm_->size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor sent = widened(inputs[i]);
    const at::Tensor result = widened(outputs[i]);
    complete("MPI_Ireduce_scatter_block", {sent, result}, [&](MPI_Request* request) {
      return MPI_Ireduce_scatter_block(sent.data_ptr(), result.data_ptr(), count_of(result),
                                       mpi_type_of(sent), mpi_op_of(op), comm_->get(), request);
    });
    store(outputs[i], result, op);
  }
}

void MpiBackend::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  move_parts("MPI_Iallgather", part.nbytes(), {parts, part},
             [&](std::size_t offset, int count, MPI_Datatype strided, MPI_Request* request) {
               return MPI_Iallgather(advanced(part, offset), count, MPI_BYTE,
                                     advanced(parts, offset), 1, strided, comm_->get(), request);
             });
}

void MpiBackend::gather(const at::Tensor& parts, const at::Tensor& part, int root) {
  move_parts("MPI_Igather", part.nbytes(), {parts, part},
             [&](std::size_t offset, int count, MPI_Datatype strided, MPI_Request* request) {
               return MPI_Igather(advanced(part, offset), count, MPI_BYTE, advanced(parts, offset),
                                  1, strided, root, comm_->get(), request);
             });
}

void MpiBackend::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  move_parts("MPI_Iscatter", part.nbytes(), {parts, part},
             [&](std::size_t offset, int count, MPI_Datatype strided, MPI_Request* request) {
               return MPI_Iscatter(advanced(parts, offset), 1, strided, advanced(part, offset),
                                   count, MPI_BYTE, root, comm_->get(), request);
             });
}

void MpiBackend::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  move_parts("MPI_Ialltoall", sent.nbytes() / comm_->size(), {received, sent},
             [&](std::size_t offset, int, MPI_Datatype strided, MPI_Request* request) {
               return MPI_Ialltoall(advanced(sent, offset), 1, strided, advanced(received, offset),
                                    1, strided, comm_->get(), request);
             });
}

}  // namespace lockstep::detail
