#include "comm/src/backends/shm/direct_reads.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <random>

namespace lockstep::detail {
namespace {

/// Below this, a system call and two more rounds cost more than a copy.
constexpr std::size_t kLeastDirectBytes = 64 << 10;

/// What a rank publishes for the rank that is to read one of its parts.
struct Offer {
  pid_t process;
  /// Only rank 0's choice is used.
  bool is_direct;
  /// In another process namespace the same number is another process, which has no such token.
  std::uint64_t token;
  std::uint64_t* token_address;
  std::byte* part;
};

bool read_from(pid_t process, void* address, Memory place) {
  for (std::size_t done = 0; done < place.size();) {
    const iovec local{place.data() + done, place.size() - done};
    const iovec remote{static_cast<std::byte*>(address) + done, local.iov_len};
    const ssize_t count = process_vm_readv(process, &local, 1, &remote, 1, 0);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

bool read_offered(const Offer& offer, Memory place) {
  std::uint64_t token = 0;
  return read_from(offer.process, offer.token_address,
                   std::as_writable_bytes(std::span(&token, 1))) &&
         token == offer.token && read_from(offer.process, offer.part, place);
}

Offer offer_in(const std::byte* box, int rank) {
  Offer offer{};
  std::memcpy(&offer, box + rank * sizeof(Offer), sizeof(Offer));
  return offer;
}

}  // namespace

bool DirectReads::Trials::next_is_direct() {
  constexpr std::int64_t kFirstTrials = 4;
  constexpr std::int64_t kMovesBetweenTrials = 32;
  const std::int64_t move = moves_++;
  if (move < kFirstTrials) return move % 2 == 1;
  const bool is_direct_faster = seconds_per_byte_[1] < seconds_per_byte_[0];
  return is_direct_faster != (move % kMovesBetweenTrials == 0);
}

void DirectReads::Trials::record(bool is_direct, double seconds_per_byte) {
  // An estimate rises slowly, since one slow move usually means that a rank was descheduled.
  double& known = seconds_per_byte_[is_direct ? 1 : 0];
  known = known == 0 ? seconds_per_byte : std::min(seconds_per_byte, 1.1 * known);
}

void DirectReads::move(const Parts& received, const Parts& sent, std::size_t longest,
                       c10::function_ref<void()> use_outboxes) {
  const int size = static_cast<int>(received.size());
  if (is_refused_ || longest < kLeastDirectBytes || size * sizeof(Offer) > ShmChannel::kOutboxBytes)
    return use_outboxes();
  const bool is_mutual = !sent.back().empty() && !received.back().empty();
  Trials& trials = trials_[{is_mutual, std::bit_width(longest)}];
  static std::uint64_t token = std::uint64_t{std::random_device{}()} << 32 | getpid();
  Offer offer{getpid(), trials.next_is_direct(), token, &token, nullptr};
  for (int to = 0; to < size; ++to) {
    offer.part = part_for(to, sent).data();
    std::memcpy(channel_.outbox() + to * sizeof(offer), &offer, sizeof(offer));
  }
  channel_.exchange();

  const bool is_direct = offer_in(channel_.inbox(0), rank_).is_direct;
  const auto start = std::chrono::steady_clock::now();
  is_refused_ = is_direct && !read_parts(received, sent);
  if (!is_direct || is_refused_) {
    use_outboxes();
    // Rank 0 would otherwise stop its clock while the others are still copying.
    channel_.exchange();
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  trials.record(is_direct, time.count() / static_cast<double>(longest));
}

bool DirectReads::read_parts(const Parts& received, const Parts& sent) {
  const int size = static_cast<int>(received.size());
  const Memory own = received[rank_];
  if (own.data() != part_for(rank_, sent).data())
    std::copy_n(part_for(rank_, sent).data(), own.size(), own.data());
  bool has_read = true;
  // Each rank starts with another sender, since readers of one process contend for its pages.
  for (int step = 1; step < size && has_read; ++step) {
    const int from = (rank_ + step) % size;
    has_read = received[from].empty() ||
               read_offered(offer_in(channel_.inbox(from), rank_), received[from]);
  }
  *channel_.outbox() = std::byte{has_read};
  channel_.exchange();
  for (int rank = 0; rank < size; ++rank)
    has_read = has_read && *channel_.inbox(rank) != std::byte{};
  // A sender that timed out in that round may have freed its part in the middle of a read. Such a
  // rank never enters this round, so no reader takes what it read for a result.
  channel_.exchange();
  return has_read;
}

}  // namespace lockstep::detail
