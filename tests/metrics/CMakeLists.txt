lockstep_rank_suite(metrics class_metrics_test.cpp detection_test.cpp gather_faults_test.cpp
  gather_test.cpp metric_test.cpp reference_test.cpp support.cpp
  collector_test.cpp kernels_test.cpp loop_test.cpp)
target_link_libraries(metrics_test PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(reference_test.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_REFERENCES="${CMAKE_CURRENT_SOURCE_DIR}/references.json")
lockstep_rank_tests(metrics PATHS window link cuda-nccl)
lockstep_rank_tests(metrics PATHS hosts FILTER Gather*:Padding.*:Metrics.*)
# The link needs two ranks, so one rank meets the second device here.
lockstep_rank_tests(metrics PATHS staging RANKS 1)
lockstep_rank_tests(metrics PATHS window RANKS 5 8 FILTER Padding.*)

lockstep_process_suite(evaluation evaluation_test.cpp)
add_dependencies(evaluation_test launcher eval_detection eval_tagging)
lockstep_process_suite(workloads workloads_test.cpp)
set_tests_properties(workloads PROPERTIES LABELS memory)
