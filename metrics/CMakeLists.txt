lockstep_component(metrics
  SOURCES
    src/binary_ranking.cpp
    src/calibration.cpp
    src/class_counts.cpp
    src/classification.cpp
    src/inputs.cpp
    src/perplexity.cpp
    src/report.cpp
    src/segmentation.cpp
    src/state.cpp
    src/summary.cpp
    src/tag_set.cpp
    src/tagging.cpp
    src/totals.cpp
    src/coco/curves.cpp
    src/coco/detection.cpp
    src/coco/matching.cpp
    src/gather/concatenate.cpp
    src/gather/gather.cpp
    src/gather/likeness.cpp
    src/gather/parcel.cpp
  LIBRARIES lockstep_comm nlohmann_json::nlohmann_json)
set_source_files_properties(src/report.cpp src/coco/curves.cpp src/coco/matching.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
