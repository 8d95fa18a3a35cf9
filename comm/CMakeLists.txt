# What the launcher needs too, so it is free of LibTorch.
file(GLOB topology CONFIGURE_DEPENDS src/topology/*.cpp)
add_library(lockstep_base STATIC ${topology} src/diagnostics/profile_summary.cpp src/util/files.cpp src/util/text.cpp)
target_include_directories(lockstep_base PUBLIC include)
target_link_libraries(lockstep_base
  PUBLIC lockstep_settings
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

lockstep_component(comm
  SOURCES
    src/backends/c10d/c10d_backend.cpp
    src/backends/c10d/gloo.cpp
    src/backends/c10d/wire_format.cpp
    src/backends/host_backends.cpp
    src/backends/host_copy/pipeline.cpp
    src/backends/host_copy/staging_backend.cpp
    src/backends/platform.cpp
    src/backends/messages/connect.cpp
    src/backends/reduction.cpp
    src/backends/shm/shm_backend.cpp
    src/backends/shm/shm_channel.cpp
    src/backends/vector_sum.cpp
    src/bootstrap/bootstrap.cpp
    src/bootstrap/launcher_info.cpp
    src/bootstrap/shared_memory.cpp
    src/bootstrap/store/store_mailbox.cpp
    src/bootstrap/store/stores.cpp
    src/check/collective_checker.cpp
    src/check/mismatch_report.cpp
    src/collectives/arguments.cpp
    src/collectives/async_reducer.cpp
    src/collectives/collectives.cpp
    src/collectives/connect_nccl.cpp
    src/collectives/connect_staging.cpp
    src/collectives/consensus.cpp
    src/collectives/differentiable_calls.cpp
    src/collectives/group_impl.cpp
    src/collectives/point_to_point.cpp
    src/collectives/ragged.cpp
    src/collectives/route.cpp
    src/device_setup.cpp
    src/diagnostics/fatal_error.cpp
    src/diagnostics/hang_detector.cpp
    src/diagnostics/last_call_table.cpp
    src/diagnostics/startup_timer.cpp
    src/diagnostics/timeline.cpp
    src/diagnostics/trace_events.cpp
    src/diagnostics/wait_graph.cpp
    src/diagnostics/waiter.cpp
    src/differentiable.cpp
    src/frontends/module_view.cpp
    src/frontends/torchscript.cpp
    src/group.cpp
    src/group_async.cpp
    src/long_wait.cpp
    src/ordering/join.cpp
    src/ordering/watchdog.cpp
    src/ordering/work.cpp
    src/ordering/work_queue.cpp
    src/profile.cpp
    src/util/collective_call.cpp
    src/util/errors.cpp
    src/util/filler.cpp
    src/world.cpp
    src/world_start.cpp
  LIBRARIES lockstep_base hwy::hwy)
target_link_libraries(lockstep_comm PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(src/backends/reduction.cpp src/backends/vector_sum.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

if(LOCKSTEP_WITH_MPI)
  lockstep_component(mpi
    SOURCES src/backends/mpi/connect.cpp src/backends/mpi/mpi_backend.cpp src/bootstrap/mpi/session.cpp)
  target_link_libraries(lockstep_mpi PRIVATE MPI::MPI_CXX)
else()
  lockstep_component(mpi SOURCES src/backends/mpi/stub.cpp src/bootstrap/mpi/stub.cpp)
endif()
target_link_libraries(lockstep_mpi PUBLIC lockstep_comm)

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
