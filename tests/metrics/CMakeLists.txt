lockstep_rank_suite(metrics class_metrics_test.cpp detection_test.cpp gather_faults_test.cpp
  gather_test.cpp metric_test.cpp reference_test.cpp support.cpp
  collector_test.cpp kernels_test.cpp loop_test.cpp traces_test.cpp)
target_link_libraries(metrics_test PRIVATE nlohmann_json::nlohmann_json)
lockstep_rank_tests(metrics
  QUICK window.1 window.3 cuda-nccl.2
  FULL window.2 window-mpirun.2 window.4 cuda-staging.1 cuda-nccl.3)
lockstep_rank_tests(metrics FULL hosts.3 hosts.4 FILTER Gather*:Padding.*:Metrics.*)
lockstep_rank_tests(metrics FULL window.5 window.8 FILTER Padding.*)

lockstep_process_suite(evaluation evaluation_test.cpp)
add_dependencies(evaluation_test launcher launcher_score)
lockstep_process_suite(workloads workloads_test.cpp FULL LABELS memory)
