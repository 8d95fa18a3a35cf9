#pragma once

#include <stdexcept>

#include <lockstep/export.h>

namespace lockstep {

/// What Lockstep throws. The message names the operation, the rank, the cause and the remedy.
///
/// A collective call that one rank gets wrong throws on every rank of its group, before any data
/// moves. The group stays usable.
class LOCKSTEP_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks of a group made different calls. The group stays usable.
class LOCKSTEP_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank did not arrive in time or never will, or a transport failed. The group refuses every
/// later call.
class LOCKSTEP_API CommunicationError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
