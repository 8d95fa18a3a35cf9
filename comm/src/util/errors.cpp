#include "comm/internal/errors.h"

#include <cstdio>
#include <cstdlib>

#include <c10/util/Exception.h>
#include <c10/util/Type.h>
#include <fmt/format.h>

#include "comm/internal/owner_process.h"
#include "comm/internal/text.h"

namespace lockstep::detail {

std::string type_of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ExternalException& external) {
    return external.type;
  } catch (...) {
    return c10::demangle(thrown.__cxa_exception_type()->name());
  }
}

std::string summary_of(const Error::Details& details, bool with_ranks) {
  if (details.call.empty()) return details.cause;
  return fmt::format("{}in {}: {}", with_ranks ? describe_ranks(details.ranks) + ", " : "",
                     details.call, details.cause);
}

std::string summary_of(const std::exception& error, bool with_ranks) {
  const auto* const ours = dynamic_cast<const Error*>(&error);
  const auto* const libtorchs = dynamic_cast<const c10::Error*>(&error);
  const std::string text = ours != nullptr        ? summary_of(ours->details(), with_ranks)
                           : libtorchs != nullptr ? libtorchs->what_without_backtrace()
                                                  : error.what();
  return text.empty() ? std::string(kNoMessage) : text;
}

void throw_locally(std::string_view call, std::string cause) {
  throw_error({.ranks = {process_rank}, .call = spelled(call), .cause = std::move(cause)});
}

void fail_at_exit() {
  at_own_exit([](int status) {
    if (status != 0) return;
    std::fflush(nullptr);
    std::_Exit(1);
  });
}

Error::Details explain_early_exit(const std::vector<int>& finished, std::span<const int> waiting,
                                  std::string_view call) {
  return {.kind = Error::Kind::early_exit,
          .ranks = finished,
          .cause = fmt::format(
              "{} finished while {} {} in {}. Every rank must make the same calls before it ends.",
              describe_ranks(finished), describe_ranks(waiting),
              waiting.size() == 1 ? "waits" : "wait", call)};
}

}  // namespace lockstep::detail
