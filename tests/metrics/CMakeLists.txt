lockstep_rank_suite(metrics class_metrics_test.cpp detection_test.cpp gather_faults_test.cpp
  gather_test.cpp metric_test.cpp reference_test.cpp support.cpp
  collector_test.cpp kernels_test.cpp loop_test.cpp)
target_link_libraries(metrics_test PRIVATE nlohmann_json::nlohmann_json)
# Lets support.cpp count the calls of Communicator::agree.
target_link_options(metrics_test PRIVATE
  LINKER:--wrap=_ZN8lockstep6detail12Communicator5agreeERNS0_9SignatureESt4spanIKSt4byteLm18446744073709551615EE)
set_source_files_properties(reference_test.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_REFERENCES="${CMAKE_CURRENT_SOURCE_DIR}/references.json")
lockstep_rank_tests(metrics PATHS window link cuda-nccl)
# The link needs two ranks, so one rank meets the second device here.
lockstep_rank_tests(metrics PATHS staging RANKS 1)
lockstep_rank_tests(metrics PATHS window RANKS 5 8 FILTER Padding.*)

lockstep_process_suite(evaluation evaluation_test.cpp)
add_dependencies(evaluation_test launcher eval_detection eval_tagging)
lockstep_process_suite(workloads workloads_test.cpp)
