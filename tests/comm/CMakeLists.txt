lockstep_rank_suite(comm async_test.cpp checks_test.cpp collectives_test.cpp deadlock_test.cpp
  groups_test.cpp tensor_cases.cpp)
lockstep_rank_tests(comm PATHS ${host_paths} ${device_paths})

lockstep_rank_tests(comm PATHS window RANKS 16 FILTER Groups.*:Checks.*:Mismatch.*)

lockstep_rank_suite(stress huge_test.cpp soak_test.cpp)
lockstep_rank_tests(stress PATHS window mpi RANKS 2 FILTER -Soak.*)
lockstep_rank_tests(stress PATHS window nodes RANKS 4 FILTER Soak.*)

set_tests_properties(stress.window.2 stress.mpi.2 PROPERTIES LABELS memory RESOURCE_LOCK memory)

add_executable(faulty faulty.cpp)
target_link_libraries(faulty PRIVATE lockstep lockstep_settings)
lockstep_process_suite(faults faults_test.cpp)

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
