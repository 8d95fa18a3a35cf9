#pragma once

#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <lockstep/export.h>

namespace lockstep {

/// What Lockstep throws. The message names the operation, the rank, the cause and the remedy.
///
/// A collective call that one rank gets wrong throws on every rank of its group, before any data
/// moves. The group stays usable.
class LOCKSTEP_API Error : public std::runtime_error {
 public:
  enum class Kind {
    failure,     ///< A bad argument, or an exception in some rank's own work.
    mismatch,    ///< Ranks made different calls.
    early_exit,  ///< A rank's program ended while others needed it.
    deadlock,
    timeout,
    backend,  ///< MPI or the GPUs' link failed, or a call was cut short.
  };

  /// The parts of the message. Where ranks failed in several ways, those of the first.
  struct Details {
    Kind kind = Kind::failure;
    /// The world ranks that the message starts with, or that exited early.
    std::vector<int> ranks{};
    /// "barrier at train.cpp:42"; empty if it is about no one call.
    std::string call{};
    /// With the remedy.
    std::string cause{};
    /// The type of the exception that those ranks' own work threw, if it did.
    std::string type{};
    /// On a rank whose own work threw: that exception.
    std::exception_ptr original{};
  };

  using std::runtime_error::runtime_error;
  Error(const std::string& message, Details details)
      : runtime_error(message), details_(std::make_shared<Details>(std::move(details))) {}

  [[nodiscard]] const Details& details() const { return *details_; }

 private:
  std::shared_ptr<const Details> details_ = std::make_shared<Details>(Details{.cause = what()});
};

/// The ranks of a group made different calls. The group stays usable.
class LOCKSTEP_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank did not arrive in time or never will, or MPI or the GPUs' link failed. The group refuses
/// every later call.
class LOCKSTEP_API CommunicationError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
