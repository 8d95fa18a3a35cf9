#pragma once

// Note [Options by keyword]
//
// A struct of options comes from Python as a dict, usually the `locals()` of the public function,
// or as a dataclass. Each member that is listed here is read by its name. A missing name keeps the
// member's default, and so does None unless the member is optional or a bool. An array stands for a
// list. A struct of results goes back as a dict, which fills a dataclass.

#include <lockstep/checkpoints.h>
#include <lockstep/metrics.h>
#include <lockstep/weights.h>
#include <lockstep/world.h>

#include "python/src/casters.h"
#include "python/src/fields.h"

namespace lockstep::python {

template <class Member>
void read_member(py::handle given, Member& member) {
  if (!std::is_same_v<Member, at::Tensor> && py::hasattr(given, "tolist"))
    return read_member(given.attr("tolist")(), member);
  if (std::is_same_v<Member, bool> || !given.is_none()) member = given.cast<Member>();
}
template <class Value>
void read_member(py::handle given, std::optional<Value>& member) {
  member = given.cast<std::optional<Value>>();
}
inline void read_member(py::handle given, std::optional<at::Scalar>& member) {
  if (!given.is_none()) member = scalar_of(given.cast<Number>());
}

template <class Struct>
struct KeywordCaster {
  PYBIND11_TYPE_CASTER(Struct, py::detail::const_name("dict[str, typing.Any]"));

  bool load(py::handle source, bool /*convert*/) {
    const py::dict keywords(py::getattr(source, "__dict__", source));
    const auto read = [&](const auto& field) {
      const py::handle given = PyDict_GetItemString(keywords.ptr(), field.name);
      try {
        if (given) read_member(given, value.*field.pointer);
      } catch (const py::cast_error&) {
        throw ArgumentError(fmt::format("expected a value in the range of {}, got {}. Correct it.",
                                        field.name, from_text(py::repr(given))));
      }
    };
    std::apply([&](const auto&... fields) { (read(fields), ...); },
               py::detail::type_caster<Struct>::kFields);
    return true;
  }

  static py::handle cast(const Struct& source, py::return_value_policy /*policy*/,
                         py::handle /*parent*/) {
    py::dict keywords;
    std::apply(
        [&](const auto&... fields) { ((keywords[fields.name] = source.*fields.pointer), ...); },
        py::detail::type_caster<Struct>::kFields);
    return keywords.release();
  }
};

}  // namespace lockstep::python

#define LOCKSTEP_BY_KEYWORD(Struct, ...)                                                  \
  template <>                                                                             \
  struct pybind11::detail::type_caster<lockstep::Struct>                                  \
      : lockstep::python::KeywordCaster<lockstep::Struct> {                               \
    static constexpr auto kFields = LOCKSTEP_NAMED_FIELDS(lockstep::Struct, __VA_ARGS__); \
  }

LOCKSTEP_BY_KEYWORD(WorldOptions, threads, share_gpus, gpu);
LOCKSTEP_BY_KEYWORD(RankProfile, compute, loading, waiting, communication, arrives_last, fetching);
LOCKSTEP_BY_KEYWORD(Profile, steps, step_seconds, ranks, bytes_per_second, slowest_rank, bottleneck,
                    advice, table);
LOCKSTEP_BY_KEYWORD(GatherOptions, root, to_host, pad_value, max_bytes, keep_first);

LOCKSTEP_BY_KEYWORD(SamplerOptions, global_batch_size, shuffle, seed, drop_last, min_rows_per_rank,
                    weights, lengths, shares, max_rows_per_rank, fillers);
LOCKSTEP_BY_KEYWORD(LossScaling, initial_scale, growth_interval);
LOCKSTEP_BY_KEYWORD(DataParallelOptions, bucket_bytes, bfloat16_transfer, loss_scaling,
                    check_replicas, buffers, report_loss);
LOCKSTEP_BY_KEYWORD(UnusedParameter, name, ranks);

LOCKSTEP_BY_KEYWORD(KeepBest, value, lowest);
LOCKSTEP_BY_KEYWORD(Progress, step, epoch, batch, values);
LOCKSTEP_BY_KEYWORD(CheckpointOptions, optimizers, loss_scales, sampler, keep, keep_best,
                    trainable_only);
LOCKSTEP_BY_KEYWORD(LoadWeightsOptions, ignore, rename, adapter);
LOCKSTEP_BY_KEYWORD(SaveWeightsOptions, prefix, config, adapter_only, lora_alpha, adapter);

LOCKSTEP_BY_KEYWORD(BinaryRankingOptions, ignore_index);
LOCKSTEP_BY_KEYWORD(CalibrationOptions, num_bins, probabilities, ignore_index);
LOCKSTEP_BY_KEYWORD(ClassificationOptions, num_classes, ignore_index, top_k);
LOCKSTEP_BY_KEYWORD(ClassRankingOptions, num_classes, multi_label, probabilities, num_thresholds,
                    max_bytes, ignore_index);
LOCKSTEP_BY_KEYWORD(ConfusionMatrixOptions, num_classes, ignore_index);
LOCKSTEP_BY_KEYWORD(DetectionOptions, box_format, max_detections, categories, iou_type, max_poses,
                    sigmas);
LOCKSTEP_BY_KEYWORD(MultiLabelOptions, num_classes, threshold, probabilities, ignore_index);
LOCKSTEP_BY_KEYWORD(PerplexityOptions, ignore_index);
LOCKSTEP_BY_KEYWORD(RegressionOptions, num_outputs);
LOCKSTEP_BY_KEYWORD(SegmentationOptions, num_classes, ignore_index, reduce_labels, align_corners,
                    label_map);
LOCKSTEP_BY_KEYWORD(TaggingOptions, tags, strict, ignore_index);

LOCKSTEP_BY_KEYWORD(EvaluateOptions, max_rows, balance, check_replicas, keep_step);
LOCKSTEP_BY_KEYWORD(McDropoutOptions, draws, max_rows, seed, probabilities, check_replicas,
                    keep_step);
LOCKSTEP_BY_KEYWORD(LoopResult, largest_forward_rows, retries);
LOCKSTEP_BY_KEYWORD(Uncertainty, mean, variance, entropy, bald, margin);
LOCKSTEP_BY_KEYWORD(CollectorOptions, max_bytes, root, path);
LOCKSTEP_BY_KEYWORD(Collected, values, ragged);
LOCKSTEP_BY_KEYWORD(TopSamplesOptions, k, smallest);
LOCKSTEP_BY_KEYWORD(RankedSamples, ids, scores);
