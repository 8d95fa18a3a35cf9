#include "metrics/src/gather/packed_buffer.h"

#include <cstring>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/internal/collective_call.h"
#include "comm/internal/tensors.h"

namespace lockstep::detail {
namespace {

using Kind = Value::Kind;

enum class Place : std::uint8_t { nowhere, host, device };

/// The size of the widest dtype.
constexpr std::int64_t kAlignment = 16;

std::int64_t round_up(std::int64_t offset, std::int64_t step) {
  return (offset + step - 1) / step * step;
}

/// A packed buffer starts with the length of its header.
std::int64_t start_of_tensors(std::size_t header_bytes) {
  return round_up(static_cast<std::int64_t>(sizeof(std::size_t) + header_bytes), kAlignment);
}

template <class T>
void put(std::string& header, T number) {
  header.append(reinterpret_cast<const char*>(&number), sizeof(T));
}

void put_text(std::string& header, const std::string& text) {
  put(header, text.size());
  header += text;
}

/// Bypasses the dispatcher, which would take most of the time for many small tensors.
at::Tensor view_of(const at::Tensor& bytes, std::int64_t offset, at::ScalarType dtype,
                   at::IntArrayRef shape) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(bytes.storage()), bytes.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  view.unsafeGetTensorImpl()->set_storage_offset(offset / view.element_size());
  return view;
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.resolve_conj().resolve_neg().contiguous();
  return plain.as_strided({plain.numel()}, {1}).view(at::kByte);
}

class Reader {
 public:
  explicit Reader(const PackedBuffer& buffer)
      : buffer_(buffer), next_(static_cast<const char*>(buffer.host.const_data_ptr())) {
    const auto length = take<std::size_t>();
    end_ = next_ + length;
    first_tensor_ = start_of_tensors(length);
  }

  [[nodiscard]] bool done() const { return next_ == end_; }

  void read(Value& value) {
    value.kind = take<Kind>();
    if (value.kind == Kind::tensor) return read_tensor(value.tensor);
    value.width = take<std::uint8_t>();
    read_text(value.bytes);
    if (value.kind == Kind::plain || value.kind == Kind::numbers) return;
    value.children.resize(take<std::size_t>());
    for (Value& child : value.children) {
      if (value.kind == Kind::map) read_text(child.key);
      read(child);
    }
  }

 private:
  template <class T>
  T take() {
    T number;
    std::memcpy(&number, next_, sizeof(T));
    next_ += sizeof(T);
    return number;
  }

  void read_text(std::string& text) {
    const auto length = take<std::size_t>();
    text.assign(next_, length);
    next_ += length;
  }

  void read_tensor(at::Tensor& tensor) {
    const auto place = take<Place>();
    if (place == Place::nowhere) return;
    const auto dtype = take<at::ScalarType>();
    const auto offset = take<std::int64_t>();
    shape_.resize(take<std::uint16_t>());
    for (std::int64_t& extent : shape_) extent = take<std::int64_t>();
    tensor = place == Place::host ? view_of(buffer_.host, first_tensor_ + offset, dtype, shape_)
                                  : view_of(buffer_.device, offset, dtype, shape_);
  }

  const PackedBuffer& buffer_;
  const char* next_;
  const char* end_ = nullptr;
  std::int64_t first_tensor_ = 0;
  std::vector<std::int64_t> shape_;
};

}  // namespace

std::int64_t Packer::bytes() const {
  return start_of_tensors(header_.size()) + host_.bytes + device_.bytes;
}

void Packer::add(const Value& value, const Path& path) {
  if (path.depth > kMostValueDepth) {
    throw Error(
        fmt::format("expected a value of at most {} levels, got a deeper one. Gather the "
                    "nodes of a tree as a vector, each with the index of its parent.",
                    kMostValueDepth));
  }
  put(header_, value.kind);
  if (value.kind == Kind::tensor) return write_tensor(value.tensor, path);
  put(header_, value.width);
  put_text(header_, value.bytes);
  if (value.kind == Kind::plain || value.kind == Kind::numbers) return;
  put(header_, value.children.size());
  for (std::size_t i = 0; i < value.children.size(); ++i) {
    if (value.kind == Kind::map) put_text(header_, value.children[i].key);
    add(value.children[i], path.into(value, i));
  }
}

void Packer::write_tensor(const at::Tensor& tensor, const Path& path) {
  if (!tensor.defined()) return put(header_, Place::nowhere);
  if (CollectiveCall check{.operation = {}, .site = {}}; !take_input(check, tensor, 1)) {
    throw Error(path.text() + ": " + check.error);
  }
  Section& section = tensor.is_cpu() ? host_ : device_;
  const std::int64_t offset =
      tensor.numel() > 0 ? round_up(section.bytes, tensor.element_size()) : 0;
  if (tensor.numel() > 0) {
    section.tensors.emplace_back(&tensor, offset);
    section.bytes = offset + tensor.numel() * tensor.element_size();
  }
  put(header_, tensor.is_cpu() ? Place::host : Place::device);
  put(header_, tensor.scalar_type());
  put(header_, offset);
  put(header_, static_cast<std::uint16_t>(tensor.dim()));
  for (const std::int64_t extent : tensor.sizes()) put(header_, extent);
}

PackedBuffer Packer::pack(at::Device place) const {
  const BelowAutograd guard;
  const std::size_t length = header_.size();
  const std::int64_t first_tensor = start_of_tensors(length);
  const at::Tensor host = at::empty({first_tensor + host_.bytes}, at::kByte);
  char* const start = static_cast<char*>(host.data_ptr());
  std::memcpy(start, &length, sizeof(length));
  header_.copy(start + sizeof(length), length);
  for (const auto& [tensor, offset] : host_.tensors) {
    if (is_plain(*tensor)) {
      std::memcpy(start + first_tensor + offset, tensor->const_data_ptr(), tensor->nbytes());
    } else {
      view_of(host, first_tensor + offset, tensor->scalar_type(), tensor->sizes()).copy_(*tensor);
    }
  }
  if (device_.tensors.empty()) return {host, at::empty({0}, at::device(place).dtype(at::kByte))};

  // Concatenated on their device, so that one copy transfers them all.
  const at::Device source = device_.tensors.front().first->device();
  const at::Tensor filler = at::zeros({kAlignment}, at::device(source).dtype(at::kByte));
  std::vector<at::Tensor> pieces;
  std::int64_t end = 0;
  for (const auto& [tensor, offset] : device_.tensors) {
    if (offset > end) pieces.push_back(filler.narrow(0, 0, offset - end));
    pieces.push_back(as_bytes(*tensor).to(source));
    end = offset + pieces.back().numel();
  }
  return {host, at::cat(pieces).to(place)};
}

std::vector<Value> unpack(const PackedBuffer& buffer) {
  std::vector<Value> values;
  for (Reader reader(buffer); !reader.done();) reader.read(values.emplace_back());
  return values;
}

}  // namespace lockstep::detail
