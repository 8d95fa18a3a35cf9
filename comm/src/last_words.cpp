#include "comm/src/last_words.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <thread>

#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/src/text.h"
#include "comm/src/transport/shared_memory.h"

namespace lockstep::detail {
namespace {

const std::terminate_handler handler_at_load = std::get_terminate();

int own_rank = 0;
/// Holds the hash of the first message that a rank of this machine has died of.
std::shared_ptr<SharedMemory> first_message;

bool is_repeat(std::string_view message) {
  if (!first_message) return false;
  const std::size_t hash = std::hash<std::string_view>{}(message);
  std::size_t first = 0;
  auto& slot = *reinterpret_cast<std::atomic<std::size_t>*>(first_message->share(0));
  return !slot.compare_exchange_strong(first, hash) && first == hash;
}

[[noreturn]] void on_terminate() {
  try {
    if (const std::exception_ptr thrown = std::current_exception()) std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    say_last_words(error);
    std::fflush(nullptr);
    std::_Exit(1);
  } catch (...) {
    notify(
        fmt::format("rank {} failed: it threw something that is not a std::exception.", own_rank));
  }
  std::abort();
}

}  // namespace

void report_uncaught_exceptions() {
  if (std::get_terminate() == handler_at_load) std::set_terminate(on_terminate);
}

void share_last_words(const MpiComm& machine, int world_rank) {
  own_rank = world_rank;
  if (machine.size() > 1) first_message = SharedMemory::create(machine, sizeof(std::size_t));
}

void say_last_words(const std::exception& error) {
  const bool wants_trace = std::getenv("TORCH_SHOW_CPP_STACKTRACES") != nullptr;
  const std::string_view message = wants_trace ? error.what() : cause_of(error);
  if (is_repeat(message)) {
    // The first exit ends the job, so let it be that of the rank that is printing.
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  } else if (dynamic_cast<const Error*>(&error) != nullptr) {
    notify(message);
  } else {
    notify(fmt::format("rank {} failed: {}", own_rank, message));
  }
}

}  // namespace lockstep::detail
