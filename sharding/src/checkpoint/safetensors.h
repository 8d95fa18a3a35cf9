#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/disk.h"
#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// Tensors of one dtype, to be stored as one of this `shape`.
struct JoinedTensor {
  std::string name{};
  std::vector<at::Tensor> parts{};
  std::vector<std::int64_t> shape{0};
};

/// Gives all of a tensor that may be sharded.
using GatherWhole = std::function<at::Tensor(const at::Tensor&)>;

/// Writes a safetensors file and syncs it. Tensors come to the host one at a time, the widest types
/// first. If it `replaces` a file, that happens in one step.
Fingerprint write_tensors(const fs::path& path, const std::vector<NamedTensor>& tensors,
                          const std::vector<JoinedTensor>& joined = {}, bool replaces = false,
                          const GatherWhole& gather = nullptr);

/// The values of a contiguous host tensor.
inline std::string_view memory_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// A safetensors file whose header has been checked against its size, so that reading from it can
/// take no more memory than the file is long. It is open only while it is being read.
class TensorFile {
 public:
  struct Entry {
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::int64_t numel;
    /// From the start of the data.
    std::int64_t offset;
  };

  explicit TensorFile(fs::path path);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Null if there is none of that name.
  [[nodiscard]] const Entry* find(const std::string& name) const;

  /// A new host tensor.
  [[nodiscard]] at::Tensor read(const Entry& entry) const;
  /// Some of its elements, as a vector.
  [[nodiscard]] at::Tensor read(const Entry& entry, std::int64_t first, std::int64_t count) const;
  /// The same, into contiguous host memory. Returns a view of the start of `bytes`.
  [[nodiscard]] at::Tensor read(const Entry& entry, std::int64_t first, std::int64_t count,
                                const at::Tensor& bytes) const;

 private:
  fs::path path_;
  std::int64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace lockstep::detail
