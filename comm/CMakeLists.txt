# Which cores and which link the ranks should use. It is free of LibTorch, for the launcher's sake.
add_library(lockstep_plan STATIC
  src/topology/cores.cpp src/topology/inventory.cpp src/topology/ladder.cpp src/topology/link_plan.cpp
  src/topology/verdict.cpp)
target_link_libraries(lockstep_plan
  PUBLIC lockstep_settings
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

lockstep_component(comm
  SOURCES
    src/check/collective_checker.cpp
    src/collectives/arguments.cpp
    src/collectives/async_all_reduce.cpp
    src/collectives/collectives.cpp
    src/collectives/group_impl.cpp
    src/collectives/consensus.cpp
    src/ordering/join.cpp
    src/collectives/ragged.cpp
    src/group.cpp
    src/collectives/async_reducer.cpp
    src/diagnostics/fatal_error.cpp
    src/bootstrap/mpi/session.cpp
    src/collectives/route.cpp
    src/util/collective_call.cpp
    src/check/mismatch_report.cpp
    src/util/text.cpp
    src/frontends/torchscript.cpp
    src/ordering/worker.cpp
    src/world.cpp
    src/collectives/connect.cpp
    src/backends/c10d/c10d_backend.cpp
    src/ordering/link_set.cpp
    src/backends/platform.cpp
    src/device_setup.cpp
    src/ordering/watchdog.cpp
    src/backends/c10d/wire_format.cpp
    src/backends/host_backends.cpp
    src/bootstrap/mpi/mpi_comm.cpp
    src/backends/mpi/mpi_control_channel.cpp
    src/backends/mpi/mpi_backend.cpp
    src/backends/reduction.cpp
    src/bootstrap/shared_memory.cpp
    src/backends/vector_sum.cpp
    src/backends/shm/shm_channel.cpp
    src/backends/shm/shm_backend.cpp
    src/long_wait.cpp
    src/bootstrap/mpi/mpi_mailbox.cpp
    src/diagnostics/wait_graph.cpp
    src/diagnostics/hang_detector.cpp
    src/diagnostics/startup_timer.cpp
    src/diagnostics/waiter.cpp
    src/diagnostics/last_call_table.cpp
  LIBRARIES lockstep_plan MPI::MPI_CXX hwy::hwy)
target_link_libraries(lockstep_comm PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(src/backends/reduction.cpp src/backends/vector_sum.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

if(LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_comm PRIVATE src/backends/c10d/cuda_platform.cpp)
  set_source_files_properties(src/backends/c10d/cuda_platform.cpp PROPERTIES
    COMPILE_DEFINITIONS USE_C10D_NCCL SKIP_PRECOMPILE_HEADERS ON)
  target_link_libraries(lockstep_comm PUBLIC lockstep_nccl)
  # Or a program's linker would take an older NCCL from the CUDA Toolkit for LibTorch's.
  target_link_options(lockstep INTERFACE LINKER:-rpath-link,${NCCL_FOLDER})
else()
  target_sources(lockstep_comm PRIVATE src/backends/cpu_platform.cpp)
endif()
