#include <gnu/libc-version.h>
#include <pwd.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cctype>
#include <sstream>

#include <fmt/format.h>

#include "launch/src/doctor/report.h"

namespace lockstep::launch {
namespace {

/// Replaces `name` where it is no part of a longer word.
void hide(std::string& text, std::string_view name, std::string_view placeholder) {
  const auto is_letter = [&](std::size_t place) {
    return place < text.size() && std::isalnum(static_cast<unsigned char>(text[place])) != 0;
  };
  for (std::size_t place = 0; !name.empty() && (place = text.find(name, place)) != text.npos;
       ++place) {
    if (is_letter(place - 1) || is_letter(place + name.size())) continue;
    text.replace(place, name.size(), placeholder);
    place += placeholder.size() - 1;
  }
}

std::string settings_section() {
  std::string text = "\nSettings\n";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    // Other variables may hold secrets.
    if (setting.starts_with("NCCL_") || setting.starts_with("LOCKSTEP_") ||
        setting.starts_with("CUDA_VISIBLE_DEVICES="))
      text += fmt::format("  {}\n", setting);
  }
  return text;
}

}  // namespace

std::string bug_report(const Findings& findings, const std::string& version,
                       const Placement& hosts) {
  utsname system{};
  uname(&system);
  std::string text = fmt::format("Lockstep {}, Linux {}, glibc {}\n\n{}{}", version, system.release,
                                 gnu_get_libc_version(), report_text(findings), settings_section());
  const passwd* const account = getpwuid(getuid());
  for (const std::string& home :
       {detail::variable("HOME"), std::string(account != nullptr ? account->pw_dir : "")}) {
    if (home.size() > 1) hide(text, home, "~");
  }
  std::vector<std::string> names{system.nodename};
  std::vector users{detail::variable("USER"),
                    std::string(account != nullptr ? account->pw_name : "")};
  for (const Host& host : hosts) {
    const std::size_t at = host.name.find('@');
    names.push_back(host.name.substr(at + 1));
    if (at != std::string::npos) users.push_back(host.name.substr(0, at));
  }
  for (const std::string_view name : names) {
    hide(text, name, "<host>");
    if (name.find_first_not_of("0123456789.") != name.npos)
      hide(text, name.substr(0, name.find('.')), "<host>");
  }
  for (const std::string& user : users) {
    if (user != "root") hide(text, user, "<user>");
  }
  for (const detail::Gpu& gpu : findings.machine.inventory.gpus) hide(text, gpu.uuid, "<id>");
  for (const std::string& uuid : findings.machine.uuids) hide(text, uuid, "<id>");
  // CUDA also takes the start of a UUID.
  std::istringstream chosen(detail::variable("CUDA_VISIBLE_DEVICES"));
  for (std::string entry; std::getline(chosen >> std::ws, entry, ',');) {
    if (entry.starts_with("GPU-")) hide(text, entry, "<id>");
  }
  return text;
}

}  // namespace lockstep::launch
