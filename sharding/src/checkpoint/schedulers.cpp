#include "sharding/src/checkpoint/schedulers.h"

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

// LibTorch has no call that saves or sets a scheduler's state, and keeps it out of reach.

namespace lockstep {
namespace detail {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct PlateauState {
  float& best;
  int& bad_epochs;
  int& cooldown;
  int& epoch;
};
PlateauState state_of_plateau(Plateau& scheduler);

/// An explicit instantiation may name private members, so this one defines the function above.
template <auto kBest, auto kBadEpochs, auto kCooldown, auto kEpoch>
struct PlateauAccess {
  friend PlateauState state_of_plateau(Plateau& scheduler) {
    return {scheduler.*kBest, scheduler.*kBadEpochs, scheduler.*kCooldown, scheduler.*kEpoch};
  }
};
template struct PlateauAccess<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                              &Plateau::last_epoch>;

unsigned& step_count_of(torch::optim::LRScheduler& scheduler) {
  struct Derived : torch::optim::LRScheduler {
    static constexpr auto count() { return &Derived::step_count_; }
  };
  return scheduler.*Derived::count();
}

}  // namespace detail

Stateful::Stateful(torch::optim::ReduceLROnPlateauScheduler* scheduler) {
  if (scheduler == nullptr) return;
  const detail::PlateauState own = detail::state_of_plateau(*scheduler);
  // By the names in PyTorch's `state_dict`.
  save = [own](const Group& /*group*/) {
    return StateDict{{"best", own.best},
                     {"num_bad_epochs", own.bad_epochs},
                     {"cooldown_counter", own.cooldown},
                     {"last_epoch", own.epoch}};
  };
  load = [own](const StateDict& state, const Group& /*group*/) {
    const auto count = [&](const char* name) {
      return static_cast<int>(std::get<std::int64_t>(state.at(name)));
    };
    own.best = static_cast<float>(std::get<double>(state.at("best")));
    own.bad_epochs = count("num_bad_epochs");
    own.cooldown = count("cooldown_counter");
    own.epoch = count("last_epoch");
  };
}

}  // namespace lockstep
