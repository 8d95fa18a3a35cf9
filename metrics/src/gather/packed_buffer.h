#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/detail/value.h>

#include "metrics/src/gather/path.h"

namespace lockstep::detail {

/// One rank's nested values as two byte tensors, however many leaves they have.
struct PackedBuffer {
  /// A header with the structure, followed by the CPU tensors.
  at::Tensor host;
  /// All other tensors. Undefined or empty if there are none.
  at::Tensor device;
};

/// Builds a `PackedBuffer`. Tensors are not copied until `pack`, so the size is known first.
class Packer {
 public:
  /// `value` must outlive the packer. Throws `Error` for a tensor that cannot be sent.
  void add(const Value& value, const Path& path = {});

  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] bool has_device_bytes() const { return device_.bytes > 0; }

  /// With the tensors that are not on the CPU brought together on `place`.
  [[nodiscard]] PackedBuffer pack(at::Device place) const;

 private:
  struct Section {
    /// Each with its offset.
    std::vector<std::pair<const at::Tensor*, std::int64_t>> tensors;
    std::int64_t bytes = 0;
  };

  void write_tensor(const at::Tensor& tensor, const Path& path);

  std::string header_;
  Section host_;
  Section device_;
};

/// The values in the order of `add`. Their tensors are views of the buffer.
std::vector<Value> unpack(const PackedBuffer& buffer);

}  // namespace lockstep::detail
