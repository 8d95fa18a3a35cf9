#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/group.h>
#include <lockstep/report.h>
#include <lockstep/state_dict.h>

namespace lockstep {

/// How the values of one piece of state combine: across updates, metrics and ranks alike.
enum class Merge { sum, min, max, concatenate };

namespace detail {
struct MetricStateImpl;
struct MetricAccess;
}  // namespace detail

/// A metric's merged state, as CPU tensors.
class LOCKSTEP_API Totals {
 public:
  /// Throws for a name that was not declared.
  [[nodiscard]] const ::at::Tensor& at(std::string_view name) const;

 private:
  friend struct detail::MetricAccess;
  std::map<std::string, ::at::Tensor, std::less<>> tensors_;
};

/// What a metric has seen on this rank. Nothing here communicates or waits for a GPU: values stay
/// on the devices that they came from until the metric is computed. Copies are independent.
class LOCKSTEP_API MetricState {
 public:
  /// Only metrics with the same `name`, `settings` and declarations merge.
  MetricState(std::string name, std::string settings);
  MetricState(const MetricState& other);
  MetricState& operator=(const MetricState& other);
  ~MetricState();

  /// Adds a piece of state, which starts empty: as zeros for a sum, and as the dtype's limit for
  /// `min` and `max`. These three are int64 or double. To `concatenate`, `shape` is that of a row.
  void declare(std::string name, Merge rule, at::ScalarType dtype, at::IntArrayRef shape = {});

  /// Merges in `value`, which has the declared shape, or any number of rows to concatenate. It is
  /// converted to the declared dtype, though never from floating point to an integer.
  void add(std::string_view name, const at::Tensor& value);
  void add(std::string_view name, const at::Scalar& value);

  /// The part of a sum, minimum or maximum that is on `device`, to be updated in place.
  [[nodiscard]] at::Tensor accumulator(std::string_view name, at::Device device);

  /// Makes `compute` throw if `bad` is true anywhere. The message says what was `expected`, how
  /// many of `values` were bad, one of them, and the `remedy`. Both tensors have the same shape.
  void flag(const at::Tensor& bad, const at::Tensor& values, std::string_view expected,
            std::string_view remedy);

  /// Throws `problem` now. Since the update is lost, `compute` throws it too, on every rank.
  [[noreturn]] void refuse(const std::string& problem);

 private:
  friend struct detail::MetricAccess;
  std::unique_ptr<detail::MetricStateImpl> impl_;
};

template <class Result>
class Metric;

namespace detail {

struct MetricAccess {
  static MetricStateImpl& impl(const MetricState& state) { return *state.impl_; }
  static auto& tensors(Totals& totals) { return totals.tensors_; }
  template <class Result>
  static const MetricState* state(const Metric<Result>& metric) {
    return &metric.state_;
  }
  template <class Result>
  static Result finish(const Metric<Result>& metric, const Totals& totals) {
    return metric.finish(totals);
  }
};

LOCKSTEP_API void merge_state(MetricState& into, const MetricState& from);
LOCKSTEP_API void reset_state(MetricState& state);
LOCKSTEP_API StateDict save_state(const MetricState& state, const Group& group);
LOCKSTEP_API void load_state(MetricState& state, const StateDict& saved, const Group& group);
LOCKSTEP_API Totals local_totals(const MetricState& state);
LOCKSTEP_API std::vector<Totals> group_totals(const Group& group,
                                              std::span<const MetricState* const> states,
                                              CallSite site);

}  // namespace detail

/// State with a merge rule. A metric declares its state in its constructor, adds to it in an
/// `update` of its own, and turns the totals into a result in `finish`. Use it from one thread at a
/// time.
///
/// An update with a wrong shape or dtype throws at once. Bad values, such as a NaN, are counted.
/// After either, `compute` throws until `reset`.
template <class Result = Report>
class Metric {
 public:
  virtual ~Metric() = default;

  /// The result over all ranks of `group`, the same on each. Collective; ranks that never updated
  /// take part. Waits for the device, and leaves the state as it was.
  [[nodiscard]] Result compute(const Group& group, CallSite site = {}) const {
    return finish(detail::group_totals(group, std::array{&state_}, std::move(site)).front());
  }

  /// The result of this rank alone.
  [[nodiscard]] Result compute() const { return finish(detail::local_totals(state_)); }

  /// Adds what `other` has seen. Throws unless it is the same metric with the same options.
  void merge(const Metric& other) { detail::merge_state(state_, other.state_); }

  /// Forgets all updates and their faults.
  void reset() { detail::reset_state(state_); }

  /// Collective. What all ranks have seen, merged, for a checkpoint.
  [[nodiscard]] StateDict state_dict(const Group& group) const {
    return detail::save_state(state_, group);
  }
  /// Gives all of that to rank 0 and nothing to the others, so that `compute(group)` goes on from
  /// it on any number of ranks. Throws unless the metric has the same options.
  void load_state_dict(const StateDict& saved, const Group& group) {
    detail::load_state(state_, saved, group);
  }

 protected:
  /// `settings` lists the options that must be the same on all ranks.
  explicit Metric(std::string name, std::string settings = {})
      : state_(std::move(name), std::move(settings)) {}
  Metric(const Metric&) = default;
  Metric& operator=(const Metric&) = default;

  MetricState& state() { return state_; }

 private:
  friend struct detail::MetricAccess;

  [[nodiscard]] virtual Result finish(const Totals& totals) const = 0;

  MetricState state_;
};

/// The results of several metrics, in one exchange whose collectives do not grow in number with
/// them: `auto [loss, scores] = compute_all(world, std::tie(losses, classification));`
template <class... Metrics>
[[nodiscard]] auto compute_all(const Group& group, const std::tuple<Metrics&...>& metrics,
                               CallSite site = {}) {
  using Access = detail::MetricAccess;
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    const std::array states{Access::state(std::get<kIndex>(metrics))...};
    const std::vector<Totals> totals = detail::group_totals(group, states, std::move(site));
    return std::make_tuple(Access::finish(std::get<kIndex>(metrics), totals[kIndex])...);
  }(std::index_sequence_for<Metrics...>{});
}

}  // namespace lockstep
