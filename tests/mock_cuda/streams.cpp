// Streams and events. Each stream is a thread, so the host really runs ahead of the device. Each
// also has a vector clock, by which races are found whether or not they strike in this run.

#include "tests/mock_cuda/streams.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "tests/mock_cuda/cards.h"
#include "tests/mock_cuda/devices.h"
#include "tests/mock_cuda/memory.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/settings.h"

namespace mock {
namespace {

using Lock = std::unique_lock<std::mutex>;
/// For each stream, the last tick that is known to come before.
using Clock = std::map<int, std::uint64_t>;

struct Capture {
  cudaStream_t stream = nullptr;
  bool is_spoiled = false;
} capture;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

struct Use : Access {
  std::uint64_t tick;
  std::string what;
};

struct Stream {
  Stream(int id, int device) : id(id), device(device) {}

  int id;
  int device;
  Clock clock;
  std::uint64_t done = 0;
  std::deque<std::function<void()>> queue;
  std::condition_variable has_work;
  /// What the host has not waited for yet.
  std::deque<Use> history;
};

std::mutex mutex;
auto& progressed = *new std::condition_variable;
/// A stream's handle is its id. The first ones are the devices' default streams.
auto& streams = *new std::map<int, Stream>;
int next_id = kMostGpus;
auto& host = *new Clock;
/// False for a watchdog.
thread_local bool gives_work = false;

std::atomic<int> counter_writes = 0;

bool has_counter_fault(std::string_view kind) {
  static const std::string fault = setting("MOCK_CUDA_COUNTER_FAULT");
  return fault == kind;
}

Stream& stream_of(cudaStream_t handle) {
  const auto id = reinterpret_cast<std::intptr_t>(handle);
  if (id >= kMostGpus) return streams.at(static_cast<int>(id));
  const int device = current_device();
  return streams.try_emplace(device, device, device).first->second;
}

void merge(Clock& into, const Clock& from) {
  for (const auto& [id, tick] : from) into[id] = std::max(into[id], tick);
}

bool is_done(const Clock& clock) {
  return std::ranges::all_of(clock, [](const auto& at) {
    return at.second == 0 || streams.at(at.first).done >= at.second;
  });
}

/// Holds up a stream before one in four of its operations.
void delay_at_random() {
  static const long longest = std::stol(setting("MOCK_CUDA_DELAY_US", "0"));
  thread_local std::minstd_rand random(std::random_device{}());
  if (longest > 0 && random() % 4 == 0)
    std::this_thread::sleep_for(std::chrono::microseconds(random() % longest));
}

[[noreturn]] void serve(Stream* stream) {
  Lock lock(mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    delay_at_random();
    std::exchange(work, nullptr)();
    lock.lock();
    ++stream->done;
    progressed.notify_all();
  }
}

std::uint64_t push(Stream& stream, std::function<void()> work) {
  if (stream.clock[stream.id] == 0) std::thread(serve, &stream).detach();
  stream.queue.push_back(std::move(work));
  stream.has_work.notify_one();
  return ++stream.clock[stream.id];
}

void find_races(Stream& stream, const std::string& what, const Access& now) {
  for (auto& [id, other] : streams) {
    auto& uses = other.history;
    while (!uses.empty() && uses.front().tick <= host[id]) uses.pop_front();
    for (auto use = uses.rbegin(); use != uses.rend() && use->tick > stream.clock[id]; ++use) {
      if (!(now.writes || use->writes) || now.begin >= use->end() || use->begin >= now.end())
        continue;
      complain("race: " + what + (now.writes ? " writes" : " reads") + " what " + use->what +
               (use->writes ? " writes" : " reads") + " on another stream");
    }
  }
}

/// Counts as a synchronisation unless the host has already waited for all of it.
cudaError_t wait_for(Lock lock, const Clock& clock, const char* why) {
  if (std::ranges::any_of(clock, [](const auto& at) { return at.second > host[at.first]; }))
    count("host_syncs", 1, why);
  progressed.wait(lock, [&] { return is_done(clock); });
  merge(host, clock);
  lock.unlock();
  release_pinned_memory();
  return cudaSuccess;
}

/// Whoever is told that work has ended may act on that, so it counts as the host's knowledge.
cudaError_t query(Lock lock, const Clock& clock) {
  if (!is_done(clock)) return cudaErrorNotReady;
  merge(host, clock);
  lock.unlock();
  release_pinned_memory();
  return cudaSuccess;
}

}  // namespace

Position enqueue(cudaStream_t handle, const std::string& what, const std::vector<Access>& accesses,
                 std::function<void()> work) {
  const Lock lock(mutex);
  gives_work = true;
  Stream& stream = stream_of(handle);
  merge(stream.clock, host);
  for (const Access& access : accesses) {
    if (access.bytes == 0) continue;
    if (device_of(access.begin) != stream.device && what != "memcpy")
      complain(what + " uses memory that is not its stream's device's");
    find_races(stream, what, access);
  }
  const std::uint64_t tick = push(stream, std::move(work));
  for (const Access& access : accesses) {
    if (access.bytes > 0) stream.history.push_back({access, tick, what});
  }
  return {stream.id, tick};
}

bool host_has_waited_for(Position position) {
  const Lock lock(mutex);
  return host[position.stream] >= position.tick;
}

void drain() {
  Lock lock(mutex);
  progressed.wait_for(lock, std::chrono::seconds(1), [] {
    return std::ranges::all_of(streams,
                               [](const auto& entry) { return is_done(entry.second.clock); });
  });
}

}  // namespace mock

using mock::answer;
using mock::Clock;
using mock::Lock;
using mock::stream_of;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
struct CUevent_st {
  int device;
  /// When its stream came to it. Null without timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> reached;
  Clock clock{};
  std::chrono::steady_clock::time_point recorded{};
  bool is_awaited = false;
};

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned /*flags*/,
                                         int /*priority*/) {
  const Lock lock(mock::mutex);
  // LibTorch takes an odd number for one of its own pool, and an even one for a pointer.
  const int id = mock::next_id += 2;
  mock::streams.try_emplace(id, id, mock::current_device());
  return answer(handle, reinterpret_cast<cudaStream_t>(id));  // NOLINT(performance-no-int-to-ptr)
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t /*handle*/) {
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock(mock::mutex);
  const Clock& clock = stream_of(handle).clock;
  return mock::query(std::move(lock), clock);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock(mock::mutex);
  const Clock clock = stream_of(handle).clock;
  return mock::wait_for(std::move(lock), clock, "stream");
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(mock::mutex);
  Clock all;
  for (const auto& [id, stream] : mock::streams) {
    if (stream.device == mock::current_device()) mock::merge(all, stream.clock);
  }
  return mock::wait_for(std::move(lock), all, "device");
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock(mock::mutex);
  mock::Stream& stream = stream_of(handle);
  event->is_awaited = true;
  mock::merge(stream.clock, event->clock);
  mock::push(stream, [clock = event->clock] {
    Lock waiting(mock::mutex);
    mock::progressed.wait(waiting, [&] { return mock::is_done(clock); });
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  answer(event, new CUevent_st{mock::current_device(), nullptr});
  if ((flags & cudaEventDisableTiming) == 0)
    (*event)->reached = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock(mock::mutex);
  if (stream_of(handle).device != event->device) return cudaErrorInvalidResourceHandle;
  if (const auto time = event->reached)
    mock::push(stream_of(handle), [time] { *time = std::chrono::steady_clock::now(); });
  *event = {event->device, event->reached, stream_of(handle).clock,
            std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned /*flags*/) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(mock::mutex);
  if (!start->reached || !end->reached) return cudaErrorInvalidResourceHandle;
  if (!mock::is_done(start->clock) || !mock::is_done(end->clock)) return cudaErrorNotReady;
  return answer(milliseconds,
                std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count());
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  // A watchdog that polls would soon order everything, and so hide every race. What it learns of an
  // event that a stream waits for orders nothing, and of any other it learns late.
  constexpr std::chrono::milliseconds kDelay(500);
  Lock lock(mock::mutex);
  if (mock::capture.stream != nullptr && mock::capture_mode == cudaStreamCaptureModeGlobal) {
    mock::capture.is_spoiled = true;
    return cudaErrorStreamCaptureUnsupported;
  }
  // As while another thread loads a kernel, for which CUDA waits for the GPU under its lock.
  static const bool blocks = mock::setting("MOCK_CUDA_BLOCKED_QUERIES") == "1";
  if (blocks && !mock::gives_work)
    mock::progressed.wait(lock, [clock = event->clock] { return mock::is_done(clock); });
  if (!mock::gives_work && event->is_awaited)
    return mock::is_done(event->clock) ? cudaSuccess : cudaErrorNotReady;
  if (!mock::gives_work && std::chrono::steady_clock::now() - event->recorded < kDelay)
    return cudaErrorNotReady;
  return mock::query(std::move(lock), event->clock);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock(mock::mutex);
  const Clock clock = event->clock;
  return mock::wait_for(std::move(lock), clock, "event");
}

// The driver's operations on memory. As on a GPU, the order that they give is unknown to CUDA.

int cuStreamWriteValue32(cudaStream_t handle, std::uint32_t* address, std::uint32_t value,
                         unsigned /*flags*/) {
  if (mock::has_counter_fault("lost-writes") ||
      (mock::has_counter_fault("lost-later") && ++mock::counter_writes > 2))
    return cudaSuccess;
  mock::enqueue(handle, "a write", {}, [=] { std::atomic_ref(*address).store(value); });
  return cudaSuccess;
}

int cuStreamWaitValue32(cudaStream_t handle, std::uint32_t* address, std::uint32_t value,
                        unsigned flags) {
  if (flags != 0) return cudaErrorNotSupported;
  if (mock::has_counter_fault("skipped-waits")) return cudaSuccess;
  mock::enqueue(handle, "a wait", {}, [=, is_endless = mock::has_counter_fault("endless-waits")] {
    while (is_endless || static_cast<std::int32_t>(std::atomic_ref(*address).load() - value) < 0)
      std::this_thread::sleep_for(std::chrono::microseconds(20));
  });
  return cudaSuccess;
}

// A capture records nothing. It only keeps CUDA's rule against querying events meanwhile.

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  const Lock lock(mock::mutex);
  mock::capture = {handle};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*handle*/, cudaGraph_t* graph) {
  const Lock lock(mock::mutex);
  *graph = nullptr;
  return std::exchange(mock::capture, {}).is_spoiled ? cudaErrorStreamCaptureInvalidated
                                                     : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  const bool is_active = handle != nullptr && handle == std::atomic_ref(mock::capture.stream);
  return answer(status, is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mock::capture_mode);
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
