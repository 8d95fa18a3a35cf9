// NCCL's collectives. A call only enqueues; its stream's thread moves and reduces the data.

#include <algorithm>
#include <csignal>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "tests/mock_cuda/memory.h"
#include "tests/mock_cuda/nccl_comm.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/settings.h"
#include "tests/mock_cuda/streams.h"

namespace mock {
namespace {

template <class Visitor>
auto with_type(ncclDataType_t type, Visitor visit) {
  switch (type) {
    case ncclInt8:
      return visit(std::int8_t{}, "int8");
    case ncclInt32:
      return visit(std::int32_t{}, "int32");
    case ncclUint32:
      return visit(std::uint32_t{}, "uint32");
    case ncclInt64:
      return visit(std::int64_t{}, "int64");
    case ncclUint64:
      return visit(std::uint64_t{}, "uint64");
    case ncclFloat16:
      return visit(c10::Half{}, "float16");
    case ncclBfloat16:
      return visit(c10::BFloat16{}, "bfloat16");
    case ncclFloat32:
      return visit(float{}, "float32");
    case ncclFloat64:
      return visit(double{}, "float64");
    default:
      return visit(std::uint8_t{}, "uint8");
  }
}

struct Piece {
  int peer;
  const void* data;
};

/// Every collective is pieces of one size to send and to receive. Those that are received at one
/// address are reduced.
struct Call {
  [[nodiscard]] std::size_t bytes() const {
    return count * with_type(type, [](auto value, const char* /*name*/) { return sizeof(value); });
  }
  /// "all_reduce float32[120] in 4".
  [[nodiscard]] std::string describe() const {
    return name + " " + with_type(type, [](auto /*value*/, const char* text) { return text; }) +
           "[" + std::to_string(count) + "] in " + std::to_string(comm->size);
  }
  /// Precedes each piece, so that its receiver can tell whether the calls match.
  [[nodiscard]] std::string header() const {
    std::string text = describe() + ", op " + std::to_string(op);
    text.resize(64, ' ');
    return text;
  }

  std::string name;
  ncclComm* comm;
  cudaStream_t stream;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  std::vector<Piece> sent{};
  std::vector<Piece> received{};
};

thread_local int group_depth = 0;
thread_local std::vector<Call> group;

/// Min and max drop NaN, as a GPU's do.
template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  const bool is_nan = a != a;  // NOLINT(misc-redundant-expression)
  if (op == ncclMin) return b < a || is_nan ? b : a;
  if (op == ncclMax) return b > a || is_nan ? b : a;
  return op == ncclProd ? T(a * b) : T(a + b);
}

void reduce(const Call& call, char* into, const char* from, bool is_last) {
  with_type(call.type, [&]<class T>(T /*type*/, const char* /*name*/) {
    auto* const totals = reinterpret_cast<T*>(into);
    const ncclRedOp_t op = call.op;
    const std::size_t count = call.count;
    for (std::size_t i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, from + i * sizeof(T), sizeof(T));
      totals[i] = combine(op, totals[i], value);
    }
    if (op != ncclAvg || !is_last) return;
    for (std::size_t i = 0; i < count; ++i) totals[i] = T(totals[i] / T(call.comm->size));
  });
}

void perform(const std::vector<Call>& batch, bool delivers_zeros) {
  ncclComm& comm = *batch.front().comm;
  ncclComm::Messages out(comm.size);
  ncclComm::Messages in(comm.size);
  for (const Call& call : batch) {
    for (const Piece& piece : call.sent)
      out[piece.peer].append(call.header()).append(backing(piece.data), call.bytes());
    for (const Piece& piece : call.received)
      in[piece.peer].append(call.header().size() + call.bytes(), 0);
  }
  for (const std::string& message : out)
    std::this_thread::sleep_for(time_to_move(message.size() / comm.size, "MOCK_NCCL_GBPS"));
  if (!comm.exchange(out, in)) return;

  std::vector<std::string_view> unread(in.begin(), in.end());
  for (const Call& call : batch) {
    const std::string expected = call.header();
    for (const Piece& piece : call.received) {
      if (!unread[piece.peer].starts_with(expected)) {
        return complain(("NCCL calls do not match: " + expected + " met ")
                            .append(unread[piece.peer].substr(0, expected.size())));
      }
      const char* const data = unread[piece.peer].data() + expected.size();
      char* const target = backing(piece.data);
      if (&piece == &call.received.front() || piece.data != call.received.front().data) {
        std::memcpy(target, data, call.bytes());
      } else {
        reduce(call, target, data, &piece == &call.received.back());
      }
      if (delivers_zeros) std::memset(target, 0, call.bytes());
      unread[piece.peer].remove_prefix(expected.size() + call.bytes());
    }
  }
}

/// Puts the open group's calls on their stream, as one.
ncclResult_t launch_group() {
  if (group_depth > 0 || group.empty()) return ncclSuccess;
  const std::vector<Call> batch = std::exchange(group, {});
  const Call& first = batch.front();
  ncclComm* const comm = first.comm;
  if (comm->closed) {
    complain("an NCCL communicator is used after its end");
    return ncclInvalidArgument;
  }
  std::vector<Access> accesses;
  std::size_t bytes = 0;
  for (const Call& call : batch) {
    if (call.comm != comm || call.stream != first.stream) {
      complain("the mock cannot group several communicators");
      return ncclInvalidUsage;
    }
    std::set<const void*> sources;
    for (const Piece& piece : call.sent) sources.insert(piece.data);
    for (const void* source : sources) accesses.push_back({source, call.bytes(), false});
    for (const Piece& piece : call.received) accesses.push_back({piece.data, call.bytes(), true});
    bytes += sources.size() * call.bytes();
  }
  const auto misaligned = [](const Access& access) {
    return reinterpret_cast<std::uintptr_t>(access.begin) % 16 != 0;
  };
  if (std::ranges::any_of(accesses, misaligned)) count("nccl_misaligned_calls");
  count("nccl_calls", 1, first.describe());
  count("nccl_input_bytes", static_cast<std::int64_t>(bytes));
  note_nccl_call(first.describe());

  ++ncclComm::calls;
  if (comm->has_fault("refuse")) return ncclSystemError;
  if (comm->has_fault("kill")) raise(SIGKILL);
  if (comm->has_fault("stop")) raise(SIGSTOP);
  const int earlier = comm->launched++;
  enqueue(first.stream, first.name, accesses, [=, delivers_zeros = comm->has_fault("zeros")] {
    comm->wait_for_calls(earlier);
    perform(batch, delivers_zeros);
    ++comm->finished;
  });
  return ncclSuccess;
}

constexpr int kNobody = -1;
/// One piece for all ranks.
constexpr int kAll = -2;
/// A piece for each rank, one after the other.
constexpr int kEach = -3;

/// `peers` is a rank, or one of the constants above.
std::vector<Piece> pieces_of(const Call& call, const void* data, int peers) {
  std::vector<Piece> pieces;
  for (int peer = 0; peer < call.comm->size; ++peer) {
    if (peers != peer && peers != kAll && peers != kEach) continue;
    pieces.push_back(
        {peer, static_cast<const char*>(data) + (peers == kEach ? peer * call.bytes() : 0)});
  }
  return pieces;
}

ncclResult_t submit(Call call, const void* in, int to, const void* out, int from) {
  call.sent = pieces_of(call, in, to);
  call.received = pieces_of(call, out, from);
  group.push_back(std::move(call));
  return launch_group();
}

}  // namespace
}  // namespace mock

using mock::kAll;
using mock::kEach;
using mock::kNobody;
using mock::submit;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGroupStart() {
  ++mock::group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  --mock::group_depth;
  return mock::launch_group();
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({"all_reduce", comm, stream, count, type, op}, in, kAll, out, kAll);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({"reduce", comm, stream, count, type, op}, in, root, out,
                comm->rank == root ? kAll : kNobody);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({"reduce_scatter", comm, stream, count, type, op}, in, kEach, out, kAll);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({"all_gather", comm, stream, count, type}, in, kAll, out, kEach);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return submit({"all_to_all", comm, stream, count, type}, in, kEach, out, kEach);
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit({"gather", comm, stream, count, type}, in, root, out,
                comm->rank == root ? kEach : kNobody);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({"broadcast", comm, stream, count, type}, in, comm->rank == root ? kAll : kNobody,
                out, root);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({"send/recv", comm, stream, count, type}, in, peer, nullptr, kNobody);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({"send/recv", comm, stream, count, type}, nullptr, kNobody, out, peer);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
