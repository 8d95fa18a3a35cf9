#include "sharding/src/checkpoint/values.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "sharding/src/tensors/checksum.h"

namespace lockstep::detail {
namespace {

constexpr std::string_view kInteger = "integer/";
constexpr std::string_view kReal = "real/";
constexpr std::string_view kText = "text/";
constexpr std::string_view kTensor = "tensor/";

/// The Python package adds objects of its own, which a program in either language can do without.
bool is_optional(std::string_view object) {
  return object.starts_with("python/");
}

std::string object_prefix(std::size_t number) {
  return fmt::format("object/{}/", number);
}

std::uint64_t hash_of(const std::vector<NamedTensor>& tensors) {
  std::uint64_t hash = 0;
  for (const auto& [name, tensor] : tensors) {
    hash = hash_combine(hash, std::hash<std::string>{}(name + describe_tensor(tensor)));
  }
  for (const std::uint64_t checksum : checksums_of(tensors)) hash = hash_combine(hash, checksum);
  return hash;
}

/// Runs `work` on an object, and names that in the problem if it throws.
void attempt_on(const std::string& name, CollectiveCall& call, const std::function<void()>& work) {
  if (!call.error.empty()) return;
  call.attempt(work);
  if (!call.error.empty()) call.error = fmt::format("for the object '{}', {}", name, call.error);
}

/// Collective. Asks each object for its state.
ObjectStates states_of(const Objects& objects, CheckedGroup& group, CollectiveCall call) {
  ObjectStates states;
  for (const auto& item : objects) {
    attempt_on(item.first, call, [&] {
      StateDict& state = states[item.first] = item.second.save(group.handle());
      // The object may go on to change them in place.
      for (auto& [name, value] : state) {
        at::Tensor* const tensor = std::get_if<at::Tensor>(&value);
        if (tensor != nullptr && tensor->defined())
          *tensor = tensor->detach().to(at::kCPU, tensor->scalar_type(), false, /*copy=*/true);
      }
    });
    // Before the next, which may be collective.
    group.check(call);
  }
  return states;
}

}  // namespace

std::vector<NamedTensor> tensors_of_values(std::string_view prefix, const StateDict& values) {
  std::vector<NamedTensor> tensors;
  for (const auto& item : values) {
    const auto add = [&](std::string_view kind, at::Tensor tensor) {
      tensors.push_back({fmt::format("{}{}{}", prefix, kind, item.first), std::move(tensor)});
    };
    if (const auto* integer = std::get_if<std::int64_t>(&item.second)) {
      add(kInteger, at::scalar_tensor(*integer, at::kLong));
    } else if (const auto* real = std::get_if<double>(&item.second)) {
      add(kReal, at::scalar_tensor(*real, at::kDouble));
    } else if (const auto* text = std::get_if<std::string>(&item.second)) {
      add(kText,
          at::from_blob(const_cast<char*>(text->data()), {std::ssize(*text)}, at::kByte).clone());
    } else if (const auto& tensor = std::get<at::Tensor>(item.second); tensor.defined()) {
      add(kTensor, tensor);
    } else {
      throw Error(
          fmt::format("expected a tensor for the value '{}', got none. Leave it out.", item.first));
    }
  }
  return tensors;
}

StateDict read_values(const TensorFile& file, std::string_view prefix) {
  StateDict values;
  for (const auto& [whole_key, entry] : file.entries()) {
    if (!whole_key.starts_with(prefix)) continue;
    const std::string key = whole_key.substr(prefix.size());
    if (key.starts_with(kInteger) && entry.dtype == at::kLong && entry.numel == 1) {
      values[key.substr(kInteger.size())] = file.read(entry).item<std::int64_t>();
    } else if (key.starts_with(kReal) && entry.dtype == at::kDouble && entry.numel == 1) {
      values[key.substr(kReal.size())] = file.read(entry).item<double>();
    } else if (key.starts_with(kText) && entry.dtype == at::kByte) {
      values[key.substr(kText.size())] = std::string(memory_of(file.read(entry)));
    } else if (key.starts_with(kTensor)) {
      values[key.substr(kTensor.size())] = file.read(entry);
    } else {
      throw DamagedFile(file.path(), fmt::format("'{}' cannot be {}", whole_key,
                                                 describe(entry.dtype, entry.shape)));
    }
  }
  return values;
}

void add_objects(RankContents& contents, Manifest& manifest, const Objects& objects,
                 CheckedGroup& group, CollectiveCall call) {
  for (const auto& item : states_of(objects, group, call)) {
    std::vector<NamedTensor> tensors;
    std::uint64_t hash = 0;
    attempt_on(item.first, call, [&] {
      tensors = tensors_of_values(object_prefix(manifest.objects.size()), item.second);
      hash = hash_of(tensors);
    });
    const bool is_per_rank = !have_same_hash(group, call, hash);
    manifest.objects.push_back({item.first, is_per_rank});
    if (is_per_rank || group.rank() == 0)
      contents.tensors.insert(contents.tensors.end(), tensors.begin(), tensors.end());
  }
}

ObjectStates read_objects(RankFiles& files, const Manifest& saved, const Objects& objects,
                          const CheckedGroup& group, std::vector<std::string>& notes) {
  ObjectStates states;
  for (std::size_t number = 0; number < saved.objects.size(); ++number) {
    const auto& [name, is_per_rank] = saved.objects[number];
    if (!objects.contains(name)) {
      if (is_optional(name)) continue;
      notes.push_back(
          fmt::format("it has the state of '{}', which `objects` does not list.", quotable(name)));
      continue;
    }
    const bool has_own = is_per_rank && files.size() == group.size();
    states[name] = read_values(files[has_own ? group.rank() : 0], object_prefix(number));
    if (is_per_rank == has_own || is_optional(name)) continue;
    throw Error(fmt::format(
        "expected the {} ranks that each saved a state of their own for '{}', got {}. Resume on as "
        "many ranks, or leave it out of `objects` to start it afresh. A loader from prepare has "
        "one state for all ranks.",
        files.size(), quotable(name), group.size()));
  }
  for (const auto& [name, object] : objects) {
    if (!states.contains(name) && !is_optional(name))
      notes.push_back(fmt::format("it has no state for '{}', which stays as it is.", name));
  }
  return states;
}

void load_objects(const Objects& objects, const ObjectStates& states, CheckedGroup& group,
                  CollectiveCall call) {
  const ObjectStates before = states_of(objects, group, call);
  const Group ranks = group.handle();
  try {
    for (const auto& item : states) {
      attempt_on(item.first, call, [&] { objects.at(item.first).load(item.second, ranks); });
      group.check(call);
    }
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error&) {
    for (const auto& [name, state] : before) objects.at(name).load(state, ranks);
    throw;
  }
}

}  // namespace lockstep::detail
