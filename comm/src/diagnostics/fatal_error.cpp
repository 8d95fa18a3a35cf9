#include "comm/src/diagnostics/fatal_error.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/owner_process.h"
#include "comm/internal/text.h"
#include "comm/src/bootstrap/shared_memory.h"

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;

const std::terminate_handler handler_at_load = std::get_terminate();

bool on_first_machine = true;
/// Holds the hash of the first message that a rank of this machine has ended on.
std::shared_ptr<SharedMemory> first_message;
OwnerProcess rank_process;

/// Our own errors reach every rank, so a later one only repeats the first, or follows from it.
bool is_first_of_its_kind(std::string_view message, bool is_ours) {
  if (!first_message || !rank_process.is_this_one()) return true;
  const std::size_t hash = std::hash<std::string_view>{}(message);
  std::size_t first = 0;
  auto& slot = *reinterpret_cast<std::atomic<std::size_t>*>(first_message->share(0));
  return slot.compare_exchange_strong(first, hash) || (!is_ours && first != hash);
}

/// Returns whether it printed.
bool print_once(const std::exception& error, const std::function<void()>& print = {}) {
  const bool wants_trace = std::getenv("TORCH_SHOW_CPP_STACKTRACES") != nullptr;
  const std::string message = wants_trace ? error.what() : summary_of(error);
  const bool is_ours = dynamic_cast<const Error*>(&error) != nullptr;
  const bool prints = is_first_of_its_kind(message, is_ours);
  if (prints && print) {
    print();
  } else if (prints) {
    notify(is_ours ? message : fmt::format("rank {} failed: {}", process_rank, message));
  }
  signal_agent(kExplainedSignal);
  return prints;
}

[[noreturn]] void on_terminate() {
  try {
    if (const std::exception_ptr thrown = std::current_exception()) std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    exit_with_error(error);
  } catch (...) {
    notify(fmt::format("rank {} failed: it threw something that is not a std::exception.",
                       process_rank));
  }
  std::abort();
}

}  // namespace

void report_uncaught_exceptions() {
  if (std::get_terminate() == handler_at_load) std::set_terminate(on_terminate);
}

void share_fatal_errors(const Bootstrap& machine) {
  rank_process = {};
  on_first_machine = machine.members().front() == 0;
  if (machine.size() > 1) first_message = SharedMemory::create(machine, sizeof(std::size_t));
}

void print_fatal_error(const std::exception& error) {
  // The first exit ends the job, so let it be that of the rank that is printing.
  if (!print_once(error)) std::this_thread::sleep_for(50ms);
}

void announce_uncaught(const std::exception& error, const std::function<void()>& print) {
  std::fflush(nullptr);
  // Each pause lets another rank's end, which ends the job, come first: that of a rank that has
  // returned from main, whose status is the one that matters; that of a rank that prints for all
  // machines; and that of the rank that is printing.
  const auto* const ours = dynamic_cast<const Error*>(&error);
  if (ours != nullptr && ours->details().kind == Error::Kind::early_exit) {
    std::this_thread::sleep_for(1s);
  } else if (!on_first_machine) {
    std::this_thread::sleep_for(500ms);
  }
  if (!print_once(error, print)) std::this_thread::sleep_for(1s);
}

void exit_with_error(const std::exception& error) {
  announce_uncaught(error);
  std::_Exit(1);
}

}  // namespace lockstep::detail
