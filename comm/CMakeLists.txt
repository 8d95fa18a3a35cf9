# What the launcher needs too, so it is free of LibTorch.
file(GLOB base CONFIGURE_DEPENDS src/topology/*.cpp src/diagnostics/profile_summary.cpp src/util/files.cpp src/util/text.cpp)
add_library(lockstep_base STATIC ${base})
target_include_directories(lockstep_base PUBLIC include)
target_link_libraries(lockstep_base
  PUBLIC lockstep_settings
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM sources ${base})
list(FILTER sources EXCLUDE REGEX "/mpi/[^/]+$|_platform.cpp$")
lockstep_component(comm SOURCES ${sources} LIBRARIES lockstep_base hwy::hwy)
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
