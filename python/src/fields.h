#pragma once

#include <tuple>

namespace lockstep::python {

/// A member of a struct, with the name that Python knows it by.
template <class Struct, class Member>
struct Field {
  const char* name;
  Member Struct::* pointer;
};

}  // namespace lockstep::python

/// A tuple with a `Field` for each of up to 16 members, which keep their names in Python.
#define LOCKSTEP_NAMED_FIELDS(Struct, ...)                       \
  std::tuple {                                                   \
    LOCKSTEP_RESCAN_16(LOCKSTEP_EACH_FIELD(Struct, __VA_ARGS__)) \
  }

// The preprocessor has no loop, so each further scan of the list takes one more member from it.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_EACH_FIELD(Struct, member, ...)                \
  lockstep::python::Field{#member, &Struct::member} __VA_OPT__( \
      , LOCKSTEP_NEXT_FIELD LOCKSTEP_CALL(Struct, __VA_ARGS__))
// NOLINTEND(bugprone-macro-parentheses)
#define LOCKSTEP_NEXT_FIELD() LOCKSTEP_EACH_FIELD
#define LOCKSTEP_CALL ()
#define LOCKSTEP_SCAN(...) __VA_ARGS__
#define LOCKSTEP_RESCAN_4(...) LOCKSTEP_SCAN(LOCKSTEP_SCAN(LOCKSTEP_SCAN(__VA_ARGS__)))
#define LOCKSTEP_RESCAN_16(...) \
  LOCKSTEP_RESCAN_4(LOCKSTEP_RESCAN_4(LOCKSTEP_RESCAN_4(LOCKSTEP_RESCAN_4(__VA_ARGS__))))
