#pragma once

#include <c10/core/CPUAllocator.h>

namespace lockstep::testing {

/// While it lives, host tensors of some size cannot be had once `count` have been made.
class ShortMemory final : public c10::Allocator {
 public:
  ShortMemory(std::size_t bytes, int count) : bytes_(bytes), left_(count) {
    c10::SetCPUAllocator(this);
  }
  ShortMemory(const ShortMemory&) = delete;
  ShortMemory& operator=(const ShortMemory&) = delete;
  ~ShortMemory() override { c10::SetCPUAllocator(usual_); }

  c10::DataPtr allocate(std::size_t bytes) override {
    TORCH_CHECK(bytes != bytes_ || left_-- > 0, "out of memory");
    return usual_->allocate(bytes);
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* usual_ = c10::GetCPUAllocator();
  std::size_t bytes_;
  int left_;
};

}  // namespace lockstep::testing
