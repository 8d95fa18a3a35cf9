#include <atomic>
#include <mutex>
#include <vector>

#include <lockstep/filler.h>

namespace lockstep {
namespace {

/// The live marks, with the one that counts last. Loops over two loaders need not nest.
class Marks {
 public:
  /// Never destroyed, since a static loader's mark may outlast any other static object.
  static Marks& of_process() {
    static Marks& marks = *new Marks;
    return marks;
  }

  [[nodiscard]] bool says_filler() const { return says_filler_; }

  /// Removes `mark`, and puts it back as the last if it has a `value`.
  void update(const FillerMark* mark, const bool* value) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(live_, [&](const auto& entry) { return entry.first == mark; });
    if (value != nullptr) live_.emplace_back(mark, *value);
    says_filler_ = !live_.empty() && live_.back().second;
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<const FillerMark*, bool>> live_;
  std::atomic<bool> says_filler_ = false;
};

}  // namespace

bool is_filler() {
  return Marks::of_process().says_filler();
}

FillerMark::~FillerMark() {
  Marks::of_process().update(this, nullptr);
}

void FillerMark::set(bool is_filler) {
  Marks::of_process().update(this, &is_filler);
}

}  // namespace lockstep
