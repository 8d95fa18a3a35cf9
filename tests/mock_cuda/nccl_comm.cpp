// NCCL's communicators: how they start, move bytes and end.

#include "tests/mock_cuda/nccl_comm.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <sstream>

#include "tests/mock_cuda/devices.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/settings.h"

namespace {

using mock::setting;

constexpr int kNapMicroseconds = 1000;

/// Abstract, so that nothing is left behind; or in MOCK_NCCL_SOCKETS, to cross network namespaces.
template <class Function>
int at_address(Function function, int socket, const std::string& id, int owner) {
  const std::string folder = setting("MOCK_NCCL_SOCKETS");
  const std::string path =
      (folder.empty() ? std::string(1, '\0') : folder + "/") + id + "-" + std::to_string(owner);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return function(socket, reinterpret_cast<sockaddr*>(&address), sizeof(address));
}

/// NCCL refuses two ranks with the same.
std::string identity_of(int device) {
  std::array<char, 64> host{};
  gethostname(host.data(), host.size() - 1);
  std::string identity =
      std::to_string(mock::visible_gpus()[device]) + " " + setting("NCCL_HOSTID", host.data());
  identity.resize(host.size());
  return identity;
}

ncclResult_t start(ncclComm_t* comm, const std::string& id, int size, int rank) {
  *comm = new ncclComm(id, size, rank);
  return (*comm)->connect();
}

}  // namespace

ncclComm::ncclComm(std::string id, int size, int rank)
    : id(std::move(id)),
      size(size),
      rank(rank),
      device(mock::current_device()),
      sockets(size, -1) {}

bool ncclComm::has_fault(const std::string& kind) const {
  std::istringstream fields(setting("MOCK_NCCL_FAULT"));
  std::array<std::string, 3> fault;
  for (std::string& field : fault) std::getline(fields, field, ':');
  const auto& [wanted, of_rank, from_call] = fault;
  return kind == wanted && (of_rank.empty() || std::stoi(of_rank) == rank) &&
         (from_call.empty() || calls >= std::stoi(from_call)) &&
         std::getenv(setting("MOCK_NCCL_CURE").c_str()) == nullptr;
}

void ncclComm::wait_for_calls(int count) const {
  while (finished < count && !closed) usleep(kNapMicroseconds);
}

ncclResult_t ncclComm::connect() {
  if (has_fault("error")) return ncclSystemError;
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  at_address(bind, listener, id, rank);
  listen(listener, size);
  for (int lower = 0; lower < rank; ++lower) {
    sockets[lower] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (at_address(::connect, sockets[lower], id, lower) != 0) usleep(kNapMicroseconds);
    send(sockets[lower], &rank, sizeof(rank), MSG_NOSIGNAL);
  }
  for (int higher = rank + 1; higher < size; ++higher) {
    const int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    recv(accepted, &peer, sizeof(peer), MSG_WAITALL);
    sockets[peer] = accepted;
  }
  close(listener);
  mock::count("nccl_communicators", 1, "on " + setting("NCCL_SOCKET_IFNAME", "any interface"));
  const Messages gpus = all_gather(identity_of(device));
  return std::set(gpus.begin(), gpus.end()).size() == gpus.size() ? ncclSuccess : ncclInvalidUsage;
}

bool ncclComm::exchange(const Messages& out, Messages& in) {
  std::vector<std::size_t> written(size);
  std::vector<std::size_t> read(size);
  in[rank] = out[rank];
  if (has_fault("lost")) error = ncclRemoteError;
  bool is_stuck = has_fault("hang") || has_fault("lost");
  while (!closed) {
    std::vector<pollfd> waits;
    for (int peer = 0; peer < size && !is_stuck; ++peer) {
      const auto move = [&](auto transfer, auto& message, std::size_t& done, short event) {
        if (peer == rank || done == message.size()) return;
        const ssize_t moved = transfer(sockets[peer], message.data() + done, message.size() - done,
                                       MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved > 0) done += moved;
        if (done < message.size()) waits.push_back({sockets[peer], event, 0});
        if (moved > 0 || (moved < 0 && errno == EAGAIN)) return;
        // Only over sockets does NCCL notice that a peer is gone.
        if (setting("NCCL_SHM_DISABLE") == "1") error = ncclRemoteError;
        is_stuck = true;
      };
      move(send, out[peer], written[peer], POLLOUT);
      move(recv, in[peer], read[peer], POLLIN);
    }
    if (waits.empty() && !is_stuck) return true;
    poll(waits.data(), waits.size(), 20);
  }
  return false;
}

ncclComm::Messages ncclComm::all_gather(const std::string& own) {
  Messages all(size, own);
  exchange(Messages(all), all);
  return all;
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "mock-nccl-%d-%x", getpid(),
                std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return start(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return start(comm, id.internal, size, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->wait_for_calls(comm->launched);
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* /*config*/) {
  ncclCommFinalize(comm);
  using Place = std::array<int, 3>;
  const Place own{color, key, comm->rank};
  int size = 0;
  int rank = 0;
  for (const std::string& message :
       comm->all_gather({reinterpret_cast<const char*>(own.data()), sizeof(own)})) {
    Place other{};
    std::memcpy(other.data(), message.data(), sizeof(other));
    if (other.front() != color) continue;
    ++size;
    if (other < own) ++rank;
  }
  const std::string id =
      comm->id + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
  *part = nullptr;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : start(part, id, size, rank);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  if (comm->closed.exchange(true)) {
    mock::complain("an NCCL communicator is ended twice");
    return ncclInvalidArgument;
  }
  for (const int socket : comm->sockets) shutdown(socket, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* buffer, size_t /*bytes*/, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t /*comm*/, void* /*handle*/) {
  return ncclSuccess;
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
