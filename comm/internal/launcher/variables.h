#pragma once

#include <cstdlib>
#include <map>
#include <string>

namespace lockstep::detail {

/// Environment variables, by name.
using Settings = std::map<std::string, std::string>;

/// The value of an environment variable; empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Puts settings in this process's environment. By default, those that are there already win.
inline void export_settings(const Settings& settings, bool overwrite = false) {
  for (const auto& [name, value] : settings) setenv(name.c_str(), value.c_str(), overwrite ? 1 : 0);
}

}  // namespace lockstep::detail
