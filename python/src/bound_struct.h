#pragma once

#include <map>

#include "python/src/casters.h"
#include "python/src/fields.h"

namespace lockstep::python {

/// For each member of a struct, by its name in Python, what sets it from a pickle.
template <class Struct>
auto& member_setters() {
  static std::map<std::string, std::function<void(Struct&, py::handle)>> setters;
  return setters;
}

/// Binds a public struct whose members Python reads. It copies and pickles as a dict of them by
/// name, so that a pickle still loads once the struct has gained members.
template <class Struct, class... Bases>
class BoundStruct : public py::class_<Struct, Bases...> {
 public:
  template <class... Extras>
  BoundStruct(py::module_& module, const char* name, const Extras&... extras)
      : py::class_<Struct, Bases...>(module, name, extras...) {
    this->def(py::pickle(&get_state, &set_state));
  }

  template <class Member>
  BoundStruct& member(const char* name, Member Struct::* pointer) {
    this->def_readonly(name, pointer);
    member_setters<Struct>()[name] = [pointer](Struct& target, py::handle value) {
      // None stands for an undefined tensor, which a member starts as.
      if (!value.is_none()) target.*pointer = value.cast<Member>();
    };
    return *this;
  }

  template <class... Fields>
  BoundStruct& members(const std::tuple<Fields...>& fields) {
    std::apply([this](const auto&... field) { (member(field.name, field.pointer), ...); }, fields);
    return *this;
  }

 private:
  static py::dict get_state(const py::object& self) {
    py::dict state = py::getattr(self, "__dict__", py::dict()).attr("copy")();
    const auto get = [&](const auto& setters) {
      for (const auto& [name, set] : setters) state[name.c_str()] = self.attr(name.c_str());
    };
    (get(member_setters<Bases>()), ..., get(member_setters<Struct>()));
    return state;
  }

  /// What is left of the state are the attributes of a subclass.
  static std::pair<Struct, py::dict> set_state(const py::dict& state) {
    Struct target{};
    const py::dict left = state.attr("copy")();
    const auto take = [&](const auto& setters) {
      for (const auto& [name, set] : setters) set(target, left.attr("pop")(name, py::none()));
    };
    (take(member_setters<Bases>()), ..., take(member_setters<Struct>()));
    return {std::move(target), left};
  }
};

}  // namespace lockstep::python
