#include "sharding/src/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "comm/internal/tensors.h"
#include "sharding/src/checkpoint/untrusted_json.h"
#include "sharding/src/offload/frozen_storage.h"

namespace lockstep::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "as safetensors files are");

constexpr std::int64_t kLengthBytes = 8;
/// The limit of the reference implementation.
constexpr std::int64_t kMostHeaderBytes = 100'000'000;
constexpr std::int64_t kPieceBytes = 2 << 20;
constexpr std::size_t kMostDimensions = 64;
constexpr std::string_view kMetadata = "__metadata__";

struct Type {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr std::array<Type, 16> kTypes{{
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
}};

std::int64_t width_of(at::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::string header_for(const std::vector<JoinedTensor>& tensors) {
  nlohmann::json header{{kMetadata, {{"format", "pt"}}}};
  std::size_t offset = 0;
  for (const auto& [name, parts, shape] : tensors) {
    const at::Tensor& tensor = parts.front();
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &Type::dtype);
    if (type == kTypes.end() || tensor.layout() != at::kStrided) {
      throw Error(fmt::format(
          "expected dense tensors of the types that safetensors has, got '{}' of {}. Convert it.",
          name, describe_tensor(tensor)));
    }
    if (header.contains(name)) throw Error(fmt::format("the name '{}' is taken. Rename it.", name));
    const std::size_t start = offset;
    for (const at::Tensor& part : parts) offset += part.nbytes();
    header[name] = {{"dtype", type->name}, {"shape", shape}, {"data_offsets", {start, offset}}};
  }
  try {
    std::string text = header.dump();
    text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
    return text;
  } catch (const nlohmann::json::type_error&) {
    throw Error("expected names in UTF-8, got one that is not. Rename that value or parameter.");
  }
}

TensorFile::Entry entry_in(const std::string& name, const nlohmann::json& json) {
  const auto& type_name = json.at("dtype").get_ref<const std::string&>();
  const auto* type = std::ranges::find(kTypes, type_name, &Type::name);
  if (type == kTypes.end()) {
    throw std::invalid_argument(fmt::format("'{}' has the unknown type '{}'", name, type_name));
  }
  const auto& offsets = array_in(json.at("data_offsets"));
  if (offsets.size() != 2)
    throw std::invalid_argument(fmt::format("'{}' lacks its two offsets", name));

  TensorFile::Entry entry{type->dtype, {}, 1, count_in(offsets[0])};
  // Zeros count as ones here, since the strides of an empty tensor can overflow too.
  std::int64_t span = width_of(entry.dtype);
  for (const nlohmann::json& item : array_in(json.at("shape"))) {
    const std::int64_t extent = entry.shape.emplace_back(count_in(item));
    if (__builtin_mul_overflow(span, std::max<std::int64_t>(extent, 1), &span) ||
        entry.shape.size() > kMostDimensions) {
      throw std::invalid_argument(fmt::format("'{}' has an impossible shape", name));
    }
    entry.numel *= extent;
  }
  const std::int64_t bytes = count_in(offsets[1]) - entry.offset;
  if (bytes != entry.numel * width_of(entry.dtype)) {
    throw std::invalid_argument(fmt::format("expected {} bytes for '{}', got {}",
                                            entry.numel * width_of(entry.dtype), name, bytes));
  }
  return entry;
}

/// The tensors must fill the data exactly: overlapping ones could make a small file take any
/// memory.
void require_tiling(const fs::path& path, const std::map<std::string, TensorFile::Entry>& entries,
                    std::int64_t data_bytes) {
  std::vector<std::pair<std::int64_t, std::int64_t>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries) {
    spans.emplace_back(entry.offset, entry.offset + entry.numel * width_of(entry.dtype));
  }
  std::ranges::sort(spans);
  std::int64_t filled = 0;
  for (const auto& [begin, end] : spans) {
    if (begin != filled) throw DamagedFile(path, "its tensors overlap or leave a gap");
    filled = end;
  }
  if (filled != data_bytes) {
    throw DamagedFile(path, fmt::format("expected {} bytes of data, got {}", filled, data_bytes));
  }
}

}  // namespace

Fingerprint write_tensors(const fs::path& path, const std::vector<NamedTensor>& tensors,
                          const std::vector<JoinedTensor>& joined, bool replaces,
                          const GatherWhole& gather) {
  DraftFile file = replaces ? DraftFile::beside(path) : DraftFile(path);
  std::vector<JoinedTensor> all;
  all.reserve(tensors.size() + joined.size());
  for (const auto& [name, tensor] : tensors) all.push_back({name, {tensor}, tensor.sizes().vec()});
  all.insert(all.end(), joined.begin(), joined.end());
  // Wide types first, so that every tensor is aligned for a reader that maps the file.
  std::ranges::stable_sort(all, std::greater(), [](const JoinedTensor& each) {
    return each.parts.front().element_size();
  });
  const std::string header = header_for(all);
  const std::uint64_t length = header.size();
  Fingerprint written;
  const auto append = [&](std::string_view data) {
    for (std::size_t done = 0; done < data.size(); done += Fingerprint::kChunkBytes) {
      const std::string_view chunk = data.substr(done, Fingerprint::kChunkBytes);
      file.append(chunk);
      written.add(chunk);
    }
  };
  append({reinterpret_cast<const char*>(&length), kLengthBytes});
  append(header);
  for (const JoinedTensor& each : all) {
    for (const at::Tensor& part : each.parts) {
      const at::Tensor whole = in_store(gather ? gather(part) : part);
      append(memory_of(whole.detach().cpu().resolve_conj().resolve_neg().contiguous()));
    }
  }
  file.publish(path);
  return written;
}

TensorFile::TensorFile(fs::path path) : path_(std::move(path)) {
  const ExistingFile file(path_);
  version_ = file.version();
  std::int64_t length = 0;
  file.read(0, kLengthBytes, &length);
  if (length < 0 || length > std::min(kMostHeaderBytes, file.size() - kLengthBytes)) {
    const std::string start = file.read(0, kLengthBytes);
    if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
      throw DamagedFile(path_,
                        "expected safetensors, got a pickle from torch.save. Convert it in Python: "
                        "safetensors.torch.save_model(model, 'model.safetensors')");
    }
    if (start == "version ")
      throw DamagedFile(path_, "expected safetensors, got a Git LFS pointer. Run git lfs pull");
    throw DamagedFile(
        path_, fmt::format("expected a safetensors header within its {} bytes, got one of {}",
                           file.size(), static_cast<std::uint64_t>(length)));
  }
  data_start_ = kLengthBytes + length;
  interpret_json(path_, file.read(kLengthBytes, length), [this](const nlohmann::json& header) {
    for (const auto& [name, json] : object_in(header)) {
      if (name != kMetadata) entries_.emplace(name, entry_in(name, json));
    }
  });
  require_tiling(path_, entries_, file.size() - data_start_);
}

const TensorFile::Entry* TensorFile::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

StoredTensor TensorFile::open(const Entry& entry) const {
  std::shared_ptr<const ExistingFile> file = opened_.lock();
  if (!file) {
    file = std::make_shared<const ExistingFile>(path_);
    if (file->version() != version_) {
      throw Error(
          fmt::format("expected '{}' to stay as it is while it is read, got a change. Try again "
                      "once it is written.",
                      path_.string()));
    }
    opened_ = file;
  }
  return {std::move(file), data_start_ + entry.offset, entry.dtype, entry.shape};
}

at::Tensor StoredTensor::read() const {
  at::Tensor values = at::empty(shape, dtype);
  read_into(values);
  return values;
}

void StoredTensor::read_into(const at::Tensor& target, std::int64_t first) const {
  const std::int64_t width = width_of(dtype);
  // A bool that is neither 0 nor 1 is undefined behaviour, so bools are converted from bytes.
  const at::ScalarType raw = dtype == at::kBool ? at::kByte : dtype;
  const bool is_flat = is_plain(target) && !at::isTensorSubclassLike(target);
  if (is_flat && target.is_cpu() && target.scalar_type() == raw) {
    file->read(start + first * width, target.numel() * width, target.data_ptr());
    // Autograd has to learn that the tensor changed.
    return write_back(target, target);
  }
  // Small pieces pass through one buffer, so that a rank never holds a second copy of a weight.
  const std::int64_t step =
      is_flat ? std::min(kPieceBytes / width, target.numel()) : target.numel();
  // glibc would keep many freed tensors of this size, since it reuses aligned blocks poorly.
  std::vector<std::byte> memory(step * width);
  const at::Tensor buffer = at::from_blob(memory.data(), {step}, raw);
  for (std::int64_t done = 0; done < target.numel(); done += step) {
    const at::Tensor piece = is_flat ? target.view(-1).slice(0, done, done + step) : target;
    const at::Tensor values = buffer.narrow(0, 0, piece.numel());
    file->read(start + (first + done) * width, piece.numel() * width, values.data_ptr());
    piece.copy_(values.view(piece.sizes()).to(dtype));
  }
}

}  // namespace lockstep::detail
