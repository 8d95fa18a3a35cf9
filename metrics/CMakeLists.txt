lockstep_component(metrics
  SOURCES
    src/calibration.cpp
    src/class_counts.cpp
    src/classification.cpp
    src/inputs.cpp
    src/mistakes.cpp
    src/multi_label.cpp
    src/perplexity.cpp
    src/probabilities.cpp
    src/regression.cpp
    src/report.cpp
    src/row_scores.cpp
    src/saved_state.cpp
    src/segmentation.cpp
    src/state.cpp
    src/summary.cpp
    src/tag_set.cpp
    src/tagging.cpp
    src/totals.cpp
    src/upsampled_counts.cpp
    src/coco/curves.cpp
    src/coco/detection.cpp
    src/coco/image_side.cpp
    src/coco/masks.cpp
    src/coco/matching.cpp
    src/coco/overlap.cpp
    src/coco/polygons.cpp
    src/gather/concatenate.cpp
    src/gather/gather.cpp
    src/gather/schema_checker.cpp
    src/gather/packed_buffer.cpp
    src/predictions/collector.cpp
    src/predictions/npy_writer.cpp
    src/predictions/top_samples.cpp
    src/ranking/binary_ranking.cpp
    src/ranking/class_ranking.cpp
    src/ranking/ranking_curve.cpp
    src/kernels/candidates.cpp
    src/kernels/scan_row.cpp
    src/kernels/threads.cpp
    src/kernels/upsample_strip.cpp
    src/kernels/upsample_tile.cpp
    src/loop/loop.cpp
    src/loop/mc_dropout.cpp
    src/loop/modes.cpp
    src/loop/progress_bar.cpp
  LIBRARIES lockstep_comm lockstep_sharding nlohmann_json::nlohmann_json)
set_source_files_properties(src/report.cpp src/coco/curves.cpp src/coco/masks.cpp src/coco/matching.cpp
  src/coco/overlap.cpp src/coco/polygons.cpp src/kernels/upsample_strip.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/kernels/candidates.cpp src/kernels/scan_row.cpp src/kernels/upsample_tile.cpp
  PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/kernels/threads.cpp PROPERTIES
  COMPILE_OPTIONS ${OpenMP_CXX_FLAGS} SKIP_PRECOMPILE_HEADERS ON)
target_link_options(lockstep_metrics PUBLIC ${OpenMP_CXX_FLAGS})
