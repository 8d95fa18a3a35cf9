#pragma once

#include <functional>
#include <string>
#include <vector>

#include <lockstep/world.h>

// Lockstep's side of compare.py. See protocol.py for the inputs and the output.

namespace lockstep::bench {

struct Entry {
  std::string name;
  /// Does the work once, and returns its answer.
  std::function<double()> work;
  /// The time is reported for each of the calls that `work` makes.
  int calls = 1;
};

class Contest {
 public:
  enum class Clock { wall, processor };

  Contest(const World& world, std::string folder) : world(world), folder_(std::move(folder)) {}

  /// Memory of its own, with the values of an input file. One extent may be -1.
  [[nodiscard]] at::Tensor load(const std::string& name, at::IntArrayRef shape,
                                at::ScalarType dtype) const;

  [[nodiscard]] std::string path_of(const std::string& name) const { return folder_ + '/' + name; }

  /// Collective. Times the entries in turn, on the slowest rank, and prints a line for each.
  void race(const std::vector<Entry>& entries, int rounds, Clock clock = Clock::wall) const;

  /// Collective. A name beside the inputs that nothing has yet.
  [[nodiscard]] std::string new_folder() const;

  const World& world;

 private:
  std::string folder_;
};

void sum_buckets(const Contest& contest);
void train_mlp(const Contest& contest);
void train_cnn(const Contest& contest);
void train_unequally(const Contest& contest);
void time_profile(const Contest& contest);
void step_optimizers(const Contest& contest);
void check_drift(const Contest& contest);
void resume_checkpoints(const Contest& contest);
void keep_checkpoints(const Contest& contest);
void gather_records(const Contest& contest);
void score_detections(const Contest& contest);
void score_masks_and_poses(const Contest& contest);
void score_logits(const Contest& contest);
void time_features(const Contest& contest);

}  // namespace lockstep::bench
