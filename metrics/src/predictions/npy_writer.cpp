#include "metrics/src/predictions/npy_writer.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>
#include <vector>

#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"

namespace lockstep::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Fixed, so that rows can be written before any rank knows the shape. NumPy allows the padding.
constexpr std::int64_t kHeaderBytes = 1024;
constexpr std::int64_t kOffsetBytes = sizeof(std::int64_t);

/// NumPy has neither bfloat16 nor the 8-bit floats. Float holds them exactly.
at::ScalarType stored_type(at::ScalarType dtype) {
  if (dtype == at::kComplexHalf) return at::kComplexFloat;
  return at::isReducedFloatingType(dtype) && dtype != at::kHalf ? at::kFloat : dtype;
}

void write_header(const DraftFile& file, at::ScalarType dtype, std::int64_t rows,
                  at::IntArrayRef row_shape) {
  const char kind = dtype == at::kBool          ? 'b'
                    : at::isComplexType(dtype)  ? 'c'
                    : at::isFloatingType(dtype) ? 'f'
                    : at::isSignedType(dtype)   ? 'i'
                                                : 'u';
  std::string shape = fmt::format("{},", rows);
  for (const std::int64_t extent : row_shape) shape += fmt::format(" {},", extent);
  std::string header("\x93NUMPY\x01\x00", 8);
  constexpr std::int64_t kTextBytes = kHeaderBytes - 10;
  header += {static_cast<char>(kTextBytes % 256), static_cast<char>(kTextBytes / 256)};
  header += fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({})}}", kind,
                        c10::elementSize(dtype), shape);
  header.resize(kHeaderBytes - 1, ' ');
  header += '\n';
  file.write(0, header.data(), kHeaderBytes);
}

std::int64_t offset_place(std::int64_t index) {
  return kHeaderBytes + index * kOffsetBytes;
}

}  // namespace

std::string RowForm::describe() const {
  std::vector<std::int64_t> extents = shape;
  if (is_ragged) extents.insert(extents.begin(), CollectiveCall::kAnyExtent);
  return fmt::format("{}rows of {}", is_ragged ? "ragged " : "", detail::describe(dtype, extents));
}

NpyWriter::NpyWriter(CheckedGroup& group, CollectiveCall call, std::filesystem::path path,
                     std::int64_t num_samples)
    : group_(group),
      path_(std::move(path)),
      num_samples_(num_samples),
      draft_name_(
          path_.string() +
          broadcast_text(group, call, fmt::format(".partial-{:08x}", std::random_device()()))) {
  for (const bool creates : {true, false}) {
    call.attempt([&] {
      if (creates != (group.rank() == 0)) return;
      if (std::filesystem::is_directory(path_)) {
        throw Error(fmt::format("expected the path of a file, got the folder '{}'. Add a name.",
                                path_.string()));
      }
      values_.emplace(draft_name_, creates);
      offsets_.emplace(draft_name_ + "-offsets", creates);
    });
    group.check(call);
  }
}

void NpyWriter::write(std::span<const std::int64_t> ids, const at::Tensor& values) {
  const at::Tensor stored = values.to(stored_type(values.scalar_type()));
  const auto row_bytes = static_cast<std::int64_t>(stored.nbytes() / ids.size());
  const auto* bytes = static_cast<const char*>(stored.const_data_ptr());
  // Consecutive samples go in one write.
  for (std::int64_t first = 0, last = 1; first < std::ssize(ids); first = last++) {
    while (last < std::ssize(ids) && ids[last] == ids[last - 1] + 1) ++last;
    values_->write(kHeaderBytes + ids[first] * row_bytes, bytes + first * row_bytes,
                   (last - first) * row_bytes);
  }
}

void NpyWriter::write_ragged(std::int64_t id, const at::Tensor& row) {
  if (!spill_) {
    const std::string name = fmt::format("{}-rank-{}", draft_name_, group_.rank());
    spill_.emplace(name, /*creates=*/true);
    unlink(name.c_str());  // No other rank opens it, and so nothing is left however this one ends.
  }
  const at::Tensor stored = row.to(stored_type(row.scalar_type()));
  const std::int64_t length = row.size(0);
  const std::array record{id, static_cast<std::int64_t>(stored.nbytes())};
  offsets_->write(offset_place(id + 1), &length, kOffsetBytes);
  spill_->append({reinterpret_cast<const char*>(record.data()), sizeof(record)});
  spill_->append({static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()});
  spill_bytes_ += static_cast<std::int64_t>(sizeof(record)) + record[1];
}

std::int64_t NpyWriter::turn_lengths_into_offsets() const {
  constexpr std::int64_t kChunk = 1 << 16;
  std::int64_t total = 0;
  for (std::int64_t first = 0; first <= num_samples_; first += kChunk) {
    std::vector<std::int64_t> chunk(std::min(kChunk, num_samples_ + 1 - first));
    offsets_->read(offset_place(first), chunk.data(), std::ssize(chunk) * kOffsetBytes);
    for (std::int64_t& entry : chunk) entry = total += entry;
    offsets_->write(offset_place(first), chunk.data(), std::ssize(chunk) * kOffsetBytes);
  }
  return total;
}

void NpyWriter::place_ragged_rows(std::int64_t item_bytes) const {
  std::vector<char> row;
  for (std::int64_t at = 0; at < spill_bytes_; at += std::ssize(row)) {
    std::array<std::int64_t, 2> record{};
    spill_->read(at, record.data(), sizeof(record));
    at += sizeof(record);
    row.resize(record[1]);
    spill_->read(at, row.data(), std::ssize(row));
    std::int64_t start = 0;
    offsets_->read(offset_place(record[0]), &start, kOffsetBytes);
    values_->write(kHeaderBytes + start * item_bytes, row.data(), std::ssize(row));
  }
}

void NpyWriter::discard() const {
  for (const std::string& name : {draft_name_, draft_name_ + "-offsets"}) unlink(name.c_str());
}

void NpyWriter::finish(CollectiveCall call, const RowForm& form) {
  const at::ScalarType dtype = stored_type(form.dtype);
  const bool is_first = group_.rank() == 0;
  const auto together = [&](const auto& step) {
    call.attempt(step);
    if (!call.error.empty()) discard();
    group_.check(call);
  };
  std::int64_t rows = num_samples_;
  if (form.is_ragged) {
    together([&] { offsets_->sync(); });
    together([&] {
      if (!is_first) return;
      offsets_->reopen();
      rows = turn_lengths_into_offsets();
      write_header(*offsets_, at::kLong, num_samples_ + 1, {});
      offsets_->sync();
    });
    call.attempt([&] {
      offsets_->reopen();
      place_ragged_rows(c10::multiply_integers(form.shape) *
                        static_cast<std::int64_t>(c10::elementSize(dtype)));
    });
  }
  together([&] { values_->sync(); });
  together([&] {
    if (!is_first) return;
    write_header(*values_, dtype, rows, form.shape);
    if (form.is_ragged)
      offsets_->publish(std::filesystem::path(path_).replace_extension(".offsets.npy"));
    values_->publish(path_);
  });
}

}  // namespace lockstep::detail
