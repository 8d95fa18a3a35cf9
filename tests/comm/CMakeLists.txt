lockstep_rank_suite(comm async_test.cpp checks_test.cpp collectives_test.cpp deadlock_test.cpp
  errors_test.cpp groups_test.cpp point_to_point_test.cpp tensor_cases.cpp)
if(LOCKSTEP_WITH_MPI)
  target_sources(comm_test PRIVATE mpi/reductions.cpp)
  target_link_libraries(comm_test PRIVATE MPI::MPI_CXX)
endif()
lockstep_rank_tests(comm
  QUICK window.1 window.2 window.3 window-mpirun.2 messages.2 mpi.2 nodes.3
    cuda-staging-mpirun.2 cuda-nccl.2
  FULL window.4 window-mpirun.3 messages.3 cuda-staging.2 cuda-nccl-mpirun.2 mpi.3 mpi.4 nodes.4 hosts.3 hosts.4
    cuda-staging.1 cuda-staging.3 cuda-nccl.3 cuda-nccl.4)
lockstep_rank_tests(comm FULL window.16 FILTER Groups.*:Checks.*:Mismatch.*)

lockstep_rank_suite(stress huge_test.cpp soak_test.cpp)
lockstep_only_for_full(stress_test)
lockstep_rank_tests(stress FULL window.2 mpi.2 FILTER -Soak.*)
lockstep_rank_tests(stress FULL window.4 nodes.4 FILTER Soak.*)
foreach(test stress.window.2 stress.mpi.2)
  if(TEST ${test})
    set_tests_properties(${test} PROPERTIES LABELS "full;memory" RESOURCE_LOCK memory)
  endif()
endforeach()

add_executable(faulty faulty.cpp)
target_link_libraries(faulty PRIVATE lockstep lockstep_settings)
lockstep_process_suite(faults faults_test.cpp)
lockstep_again_by_mpirun(faults */3:Faults.*-*Slow*)

add_executable(scenario scenario.cpp)
target_link_libraries(scenario PRIVATE lockstep lockstep_settings)
target_compile_definitions(scenario PRIVATE AT_PER_OPERATOR_HEADERS)
if(LOCKSTEP_WITH_MPI)
  add_executable(own_mpi mpi/own_mpi.cpp)
  target_link_libraries(own_mpi PRIVATE lockstep lockstep_settings MPI::MPI_CXX)
  target_compile_definitions(own_mpi PRIVATE AT_PER_OPERATOR_HEADERS)
endif()
lockstep_process_suite(world world_test.cpp)
set_tests_properties(world PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=)

lockstep_process_suite(starts starts_test.cpp FULL)
lockstep_again_by_mpirun(starts Children.*:Again.*)

# It needs Debian's slurmctld, slurmd and slurm-client.
lockstep_process_suite(slurm slurm_test.cpp FULL)

lockstep_process_suite(plan plan_test.cpp)
# Linked, so that it is the NVML that dlopen finds, even on a machine that has the real one.
target_link_libraries(plan_test PRIVATE lockstep_base -Wl,--no-as-needed mock_nvml)

# CI makes only a CUDA build, whose lint would otherwise not see the other platform.
add_library(cpu_platform OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/comm/src/backends/cpu_platform.cpp)
target_link_libraries(cpu_platform PRIVATE lockstep_comm)
