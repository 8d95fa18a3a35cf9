#include "launch/src/hosts.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

bool is_this_machine(const std::string& name) {
  return name == "localhost" || name == "127.0.0.1" || name == own_host_name();
}

int parse_count(std::string_view text, const std::string& place) {
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 1 || count > kMostRanks) {
    throw std::runtime_error(
        fmt::format("{}: expected a number of ranks, from 1 up, got '{}'.", place, text));
  }
  return count;
}

/// "a" or "a:2".
Host parse_host(const std::string& text, const std::string& place) {
  const std::size_t colon = text.find(':');
  Host host{text.substr(0, colon)};
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("-_.@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (host.name.empty() || host.name.front() == '-' ||
      !std::ranges::all_of(host.name, is_allowed)) {
    throw std::runtime_error(
        fmt::format("{}: expected NAME or NAME:RANKS, got '{}'.", place, text));
  }
  if (colon != std::string::npos) host.ranks = parse_count(text.substr(colon + 1), place);
  return host;
}

/// A name that comes again adds its ranks, as in a scheduler's list with a line for each slot.
void add(Placement& hosts, const Host& host) {
  const auto known = std::ranges::find_if(hosts, [&](const Host& other) {
    return other.name == host.name || (is_this_machine(other.name) && is_this_machine(host.name));
  });
  if (known == hosts.end()) return hosts.push_back(host);
  known->ranks = std::min(std::max(known->ranks, 1) + std::max(host.ranks, 1), kMostRanks);
}

Placement parse_list(const std::string& list) {
  Placement hosts;
  std::istringstream items(list);
  for (std::string item; std::getline(items >> std::ws, item, ',');)
    add(hosts, parse_host(item, "--hosts"));
  if (hosts.empty()) throw std::runtime_error("--hosts names no host.");
  return hosts;
}

Placement parse_file(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::ifstream file(path);
  if (!file || std::filesystem::is_directory(path)) {
    throw std::runtime_error(fmt::format("cannot read the hostfile {}.", path));
  }
  Placement hosts;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    const std::string place = fmt::format("{}:{}", path, ++number);
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    std::istringstream words(line.substr(0, line.find('#')));
    std::string word;
    if (!(words >> word)) continue;
    Host host = parse_host(word, place);
    bool is_left_out = false;
    while (words >> word) {
      if (word == "slots=0") {
        is_left_out = true;
      } else if (word.starts_with("slots=")) {
        host.ranks = parse_count(word.substr(word.find('=') + 1), place);
      } else if (!word.starts_with("max_slots=") && !word.starts_with("max-slots=")) {
        throw std::runtime_error(fmt::format("{}: expected slots=RANKS, got '{}'.", place, word));
      }
    }
    if (!is_left_out) add(hosts, host);
  }
  if (hosts.empty())
    throw std::runtime_error(
        fmt::format("the hostfile {} names no host, or only ones with slots=0.", path));
  return hosts;
}

/// Fills the hosts that have a count, in order, and spreads the rest evenly over the others.
void share_out(Placement& hosts, int ranks) {
  auto open = static_cast<int>(std::ranges::count(hosts, 0, &Host::ranks));
  const int room = count_ranks(hosts);
  if (open == 0 && room < ranks) {
    throw std::runtime_error(
        fmt::format("-n asks for {} ranks, but the hosts have room for {}. Leave out -n, or raise "
                    "their counts.",
                    ranks, room));
  }
  int spare = std::max(ranks - room, 0);
  for (Host& host : hosts) {
    if (host.ranks == 0) {
      host.ranks = (spare + open - 1) / open;
      spare -= host.ranks;
      --open;
    }
    host.ranks = std::min(host.ranks, ranks);
    ranks -= host.ranks;
  }
  std::erase_if(hosts, [](const Host& host) { return host.ranks == 0; });
}

}  // namespace

Placement place_ranks(const PlacementOptions& options, int usual_ranks) {
  Placement hosts =
      !options.hostfile.empty() ? parse_file(options.hostfile) : parse_list(options.hosts);
  for (Host& host : hosts) {
    if (options.ranks_per_host > 0) host.ranks = options.ranks_per_host;
    if (host.ranks == 0 && options.ranks == 0) host.ranks = usual_ranks;
  }
  if (options.ranks > 0) share_out(hosts, options.ranks);
  return hosts;
}

int count_ranks(const Placement& placement) {
  return std::accumulate(placement.begin(), placement.end(), 0, [](int total, const Host& host) {
    return std::min(total + host.ranks, 1 << 30);
  });
}

bool is_local(const Placement& placement) {
  return placement.size() == 1 && is_this_machine(placement.front().name);
}

}  // namespace lockstep::launch
