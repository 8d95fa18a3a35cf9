lockstep_rank_suite(comm async_test.cpp checks_test.cpp collectives_test.cpp groups_test.cpp
  tensor_cases.cpp)
lockstep_rank_tests(comm PATHS ${host_paths} ${device_paths})

lockstep_rank_suite(huge huge_test.cpp)
lockstep_rank_tests(huge PATHS window mpi RANKS 2)

add_executable(scenario scenario.cpp)
target_link_libraries(scenario PRIVATE test_paths)
target_compile_definitions(scenario PRIVATE AT_PER_OPERATOR_HEADERS)
foreach(suite gpu_setup world)
  lockstep_process_suite(${suite} ${suite}_test.cpp)
  target_compile_definitions(${suite}_test PRIVATE LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}")
endforeach()

lockstep_process_suite(plan plan_test.cpp)
# Linked, so that it is the NVML that dlopen finds, even on a machine that has the real one.
target_link_libraries(plan_test PRIVATE lockstep_plan -Wl,--no-as-needed fake_nvml)
