#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/filler.h>

namespace lockstep {
namespace {

std::atomic<bool> last_mark_says_filler = false;

/// Removes `mark` from the live marks, and puts it back as the last if it has a `value`. The last
/// mark counts, since loops over two loaders need not nest.
void update_marks(const FillerMark* mark, std::optional<bool> value) {
  // Never destroyed, since a static loader's mark may outlast any other static object.
  static auto& mutex = *new std::mutex;
  static auto& live = *new std::vector<std::pair<const FillerMark*, bool>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(live, [&](const auto& entry) { return entry.first == mark; });
  if (value) live.emplace_back(mark, *value);
  last_mark_says_filler = !live.empty() && live.back().second;
}

}  // namespace

bool is_filler() {
  return last_mark_says_filler;
}

FillerMark::~FillerMark() {
  update_marks(this, std::nullopt);
}

void FillerMark::set(bool is_filler) {
  update_marks(this, is_filler);
}

}  // namespace lockstep
