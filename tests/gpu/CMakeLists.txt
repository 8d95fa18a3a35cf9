if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()

# The machine's own GPUs, where it has some.
add_test(NAME doctor.this_machine COMMAND launcher doctor)
set_tests_properties(doctor.this_machine PROPERTIES LABELS gpu TIMEOUT 1200
  ENVIRONMENT XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR})

lockstep_rank_suite(gpu cost_test.cpp graphs_test.cpp ordering_test.cpp staging_test.cpp)
lockstep_rank_tests(gpu QUICK cuda-nccl.2 cuda-nccl.3 FULL cuda-nccl.4 FILTER -Staging.*)
lockstep_rank_tests(gpu QUICK cuda-staging.1 FILTER Cost.*)
lockstep_rank_tests(gpu QUICK cuda-staging.2 cuda-staging.3 FULL cuda-staging.4
  FILTER Graphs.*:Ordering.*:Staging.*)
set_property(TEST gpu.cuda-staging.2 gpu.cuda-staging.3 gpu.cuda-staging.4 APPEND PROPERTY
  ENVIRONMENT MOCK_CUDA_DELAY_US=2000)

if(NOT LOCKSTEP_MOCK_GPU)
  return()
endif()

add_executable(gpu_scenario scenario.cpp)
target_link_libraries(gpu_scenario PRIVATE lockstep lockstep_settings)
target_compile_definitions(gpu_scenario PRIVATE AT_PER_OPERATOR_HEADERS)
add_executable(doctor_under doctor_under.cpp)
target_link_libraries(doctor_under PRIVATE lockstep_launch)
lockstep_only_for_full(doctor_under)

foreach(suite programs setup torchrun)
  lockstep_process_suite(gpu_${suite} ${suite}_test.cpp LABELS gpu mock)
endforeach()
foreach(suite doctor faults)
  lockstep_process_suite(gpu_${suite} ${suite}_test.cpp FULL LABELS gpu mock)
endforeach()

add_test(NAME old_nccl_header COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/old_nccl_header.sh ${LOCKSTEP_TORCH_WHEEL})
set_tests_properties(old_nccl_header PROPERTIES LABELS "gpu;mock" TIMEOUT 300)
