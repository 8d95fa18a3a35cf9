lockstep_rank_suite(example_models models_test.cpp)
target_link_libraries(example_models_test PRIVATE example_images)
lockstep_rank_tests(example_models
  QUICK window.3 cuda-nccl.2
  FULL window.1 window.2 window.4 hosts.3 hosts.4 cuda-nccl.3)

lockstep_process_suite(training_programs programs_test.cpp)

lockstep_process_suite(resumed_classifier resume_test.cpp FULL)
