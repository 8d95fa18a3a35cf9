#include "launch/src/run/program_file.h"

#include <elf.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <sstream>

#include <fmt/format.h>

#include "comm/internal/text.h"
#include "launch/src/processes.h"

namespace lockstep::launch {
namespace {

/// The system would only say "No such file or directory", of a file that exists.
void check_interpreter(const std::string& name, const std::string& path) {
  std::string start(256, '\0');
  start.resize(std::ifstream(path).read(start.data(), std::ssize(start)).gcount());
  if (!start.starts_with("#!")) return;
  const std::string line = start.substr(2, start.find('\n') - 2);
  if (line.ends_with('\r')) {
    throw std::runtime_error(
        fmt::format("cannot run '{}': its #! line ends in a carriage return, as Windows' lines "
                    "(CRLF) do. Convert it with dos2unix.",
                    name));
  }
  std::string interpreter;
  if (std::istringstream(line) >> interpreter && access(interpreter.c_str(), X_OK) != 0) {
    throw std::runtime_error(
        fmt::format("cannot run '{}': its #! line names '{}', which is not an executable file.",
                    name, detail::quotable(interpreter)));
  }
}

/// Zeros where the file has none.
template <class Record>
Record read_at(std::ifstream& file, std::uint64_t offset) {
  Record record{};
  file.seekg(static_cast<std::streamoff>(offset))
      .read(reinterpret_cast<char*>(&record), sizeof(record));
  return record;
}

}  // namespace

std::string locate_program(const std::string& name) {
  const auto found = find_program(name);
  if (!found) {
    throw std::runtime_error(
        fmt::format("cannot run '{}': it is not an executable file{}.", name,
                    find_program("./" + name) ? " on the PATH. Write ./" + name : ""));
  }
  check_interpreter(name, *found);
  return std::filesystem::absolute(*found);
}

bool links_mpi(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const auto header = read_at<Elf64_Ehdr>(file, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return false;
  const auto section = [&](std::uint64_t index) {
    return read_at<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  for (int index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr entries = section(index);
    for (std::uint64_t at = 0; file && entries.sh_type == SHT_DYNAMIC && at < entries.sh_size;
         at += sizeof(Elf64_Dyn)) {
      const auto entry = read_at<Elf64_Dyn>(file, entries.sh_offset + at);
      if (entry.d_tag != DT_NEEDED) continue;
      const auto name =
          read_at<std::array<char, 7>>(file, section(entries.sh_link).sh_offset + entry.d_un.d_val);
      if (std::string_view(name.data(), name.size()) == "libmpi.") return true;
    }
  }
  return false;
}

}  // namespace lockstep::launch
