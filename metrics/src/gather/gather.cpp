#include "metrics/src/gather/gather.h"

#include <c10/util/Type.h>
#include <fmt/format.h>

#include "metrics/src/gather/concatenate.h"
#include "metrics/src/gather/packed_buffer.h"

namespace lockstep::detail {
namespace {

/// The values in each packed buffer.
enum Item : std::uint8_t { kType, kPadding, kIds, kValue };

Value ids_as_numbers(const at::Tensor& ids) {
  if (!ids.defined() || ids.numel() == 0) return to_value(std::vector<std::int64_t>());
  if (ids.dim() != 1 || !at::isIntegralType(ids.scalar_type(), /*includeBool=*/false)) {
    throw Error(fmt::format("expected the ids as a 1-D integer tensor, got {}. Pass one a sample.",
                            describe_tensor(ids)));
  }
  const at::Tensor host = ids.to(at::kCPU, at::kLong).contiguous();
  const auto* first = host.const_data_ptr<std::int64_t>();
  return to_value(std::vector(first, first + host.numel()));
}

void require_same_request(const std::vector<Part>& types, const std::vector<Part>& paddings) {
  // Both names have to fit in one message.
  const auto name_of = [](Part type) {
    return c10::demangle(type.value->bytes.c_str()).substr(0, 600);
  };
  for (std::size_t i = 1; i < types.size(); ++i) {
    if (types[i].value->bytes != types[0].value->bytes) {
      throw Error(fmt::format("rank {} passed a {}, but rank {} a {}. Pass the same type on all.",
                              types[i].rank, name_of(types[i]), types[0].rank, name_of(types[0])));
    }
    if (paddings[i].value->bytes != paddings[0].value->bytes) {
      throw Error(fmt::format("the pad_value is {} on rank {}, but {} on rank {}. Pass the same.",
                              paddings[i].value->bytes, paddings[i].rank, paddings[0].value->bytes,
                              paddings[0].rank));
    }
  }
}

Value arrange(const CheckedGroup& group, std::vector<std::vector<Value>> received,
              Arrangement arrangement, const GatherOptions& options, std::int64_t bytes) {
  const auto parts_of = [&](Item item) {
    std::vector<Part> parts(received.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      parts[rank] = {&received[rank][item], group.members()[rank]};
    }
    return parts;
  };
  require_same_request(parts_of(kType), parts_of(kPadding));
  const std::vector<Part> parts = parts_of(kValue);
  if (arrangement == Arrangement::concatenated) return concatenate(parts, {}, options, bytes);
  if (arrangement == Arrangement::by_id) return concatenate(parts, parts_of(kIds), options, bytes);
  SchemaChecker schema;
  for (const Part& part : parts) schema.require(part, {});
  Value all{.kind = Value::Kind::list};
  for (const Part& part : parts) all.children.push_back(std::move(*part.value));
  return all;
}

}  // namespace

std::optional<Value> gather_nested(CheckedGroup& group, CollectiveCall call,
                                   Arrangement arrangement, const std::type_info& type,
                                   const Value& value, Value ids, const GatherOptions& options) {
  call.root = options.root;
  check_root(call, group.size());
  Packer packer;
  call.attempt([&] {
    if (ids.kind == Value::Kind::tensor) ids = ids_as_numbers(ids.tensor);
    packer.add(to_value(std::string(type.name())));
    packer.add(to_value(describe_padding(options)));
    packer.add(ids);
    packer.add(value);
  });

  CollectiveCall opening = call;
  opening.header.count = packer.bytes();
  opening.header.set(CheckHeader::any, packer.has_device_bytes());
  const CheckHeader sizes = group.check(opening);
  const bool receives = call.root.value_or(group.rank()) == group.rank();
  if (receives && sizes.count > options.max_bytes) {
    call.set_error(size_problem(sizes.count, options.max_bytes));
  }
  // A rank learns of the others' limits before it copies anything.
  group.check(call);

  PackedBuffer own;
  call.attempt([&] { own = packer.pack(options.to_host ? at::kCPU : group.device()); });
  std::vector<at::Tensor> hosts = gather_ragged(group, call, own.host);
  std::vector<at::Tensor> devices = sizes.has(CheckHeader::any)
                                        ? gather_ragged(group, call, own.device)
                                        : std::vector(hosts.size(), own.device);
  own = {};

  std::optional<Value> result;
  call.attempt([&] {
    if (!receives) return;
    std::vector<std::vector<Value>> received(hosts.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      received[rank] = unpack({std::move(hosts[rank]), std::move(devices[rank])});
    }
    result = arrange(group, std::move(received), arrangement, options, sizes.count);
  });
  group.check(call);
  return result;
}

std::optional<Value> gather_value(const Group& group, Arrangement arrangement,
                                  const std::type_info& type, const Value& value, Value ids,
                                  const GatherOptions& options, CallSite site) {
  const std::string_view operation = arrangement == Arrangement::by_rank ? "gather"
                                     : arrangement == Arrangement::by_id ? "gather_by_id"
                                                                         : "gather_concatenated";
  return gather_nested(CheckedGroup::of(group), {.operation = operation, .site = std::move(site)},
                       arrangement, type, value, std::move(ids), options);
}

}  // namespace lockstep::detail
