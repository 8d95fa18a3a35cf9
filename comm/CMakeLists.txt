# Which cores and which link the ranks should use. It is free of LibTorch, for the launcher's sake.
add_library(lockstep_plan STATIC
  src/plan/cores.cpp src/plan/inventory.cpp src/plan/ladder.cpp src/plan/link_plan.cpp
  src/plan/verdict.cpp)
target_link_libraries(lockstep_plan
  PUBLIC lockstep_settings
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

lockstep_component(comm
  SOURCES
    src/agreement.cpp
    src/arguments.cpp
    src/async_all_reduce.cpp
    src/collectives.cpp
    src/communicator.cpp
    src/consensus.cpp
    src/follower.cpp
    src/gather_ragged.cpp
    src/group.cpp
    src/lane.cpp
    src/last_words.cpp
    src/mpi_session.cpp
    src/route.cpp
    src/signature.cpp
    src/testimony.cpp
    src/text.cpp
    src/torchscript.cpp
    src/worker.cpp
    src/world.cpp
    src/device/connect.cpp
    src/device/device_link.cpp
    src/device/link_set.cpp
    src/device/platform.cpp
    src/device/setup.cpp
    src/device/watchdog.cpp
    src/device/wire_format.cpp
    src/transport/host_link.cpp
    src/transport/mpi_comm.cpp
    src/transport/mpi_rendezvous.cpp
    src/transport/mpi_transport.cpp
    src/transport/reduction.cpp
    src/transport/shared_memory.cpp
    src/transport/vector_sum.cpp
    src/transport/window.cpp
    src/transport/window_transport.cpp
    src/waits/long_wait.cpp
    src/waits/mailbox.cpp
    src/waits/report.cpp
    src/waits/roll_call.cpp
    src/waits/start_alarm.cpp
    src/waits/watch.cpp
    src/waits/whereabouts.cpp
  LIBRARIES lockstep_plan MPI::MPI_CXX hwy::hwy)
target_link_libraries(lockstep_comm PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(src/transport/reduction.cpp src/transport/vector_sum.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

if(LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_comm PRIVATE src/device/cuda_platform.cpp)
  set_source_files_properties(src/device/cuda_platform.cpp PROPERTIES
    COMPILE_DEFINITIONS USE_C10D_NCCL SKIP_PRECOMPILE_HEADERS ON)
  target_link_libraries(lockstep_comm PUBLIC lockstep_nccl)
  # Or a program's linker would take an older NCCL from the CUDA Toolkit for LibTorch's.
  target_link_options(lockstep INTERFACE LINKER:-rpath-link,${NCCL_FOLDER})
else()
  target_sources(lockstep_comm PRIVATE src/device/cpu_platform.cpp)
endif()
