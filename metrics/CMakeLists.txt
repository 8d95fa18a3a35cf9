lockstep_component(metrics LIBRARIES lockstep_comm lockstep_sharding nlohmann_json::nlohmann_json)
set_source_files_properties(src/report.cpp src/coco/curves.cpp src/coco/masks.cpp src/coco/matching.cpp
  src/coco/polygons.cpp src/kernels/upsample_strip.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/kernels/candidates.cpp src/kernels/scan_row.cpp src/kernels/upsample_tile.cpp
  PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/kernels/threads.cpp PROPERTIES
  COMPILE_OPTIONS ${OpenMP_CXX_FLAGS} SKIP_PRECOMPILE_HEADERS ON)
target_link_options(lockstep_metrics PUBLIC ${OpenMP_CXX_FLAGS})
