# Finds what the library and the `lockstep` program are built on.

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "Expected GCC 11 or later, got ${CMAKE_CXX_COMPILER_VERSION}. Install g++-11 or a "
    "later one, and name it in CXX.")
endif()
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)
if(LOCKSTEP_TORCH_WHEEL)
  include(${CMAKE_CURRENT_LIST_DIR}/TorchWheel.cmake)
else()
  include(${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake)
  lockstep_find_torch()
endif()
if(LOCKSTEP_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
  if(NOT MPI_FOUND)
    message(FATAL_ERROR "Expected Open MPI. Install it, or build for one machine with -DLOCKSTEP_WITH_MPI=OFF.")
  endif()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(Iconv REQUIRED)

# A PyTorch from pip brings the headers of another fmt, which come before the system's.
# And a wheel must not need the system's library.
set(lockstep_fmt fmt::fmt)
if(SKBUILD OR (EXISTS ${TORCH_INSTALL_PREFIX}/include/fmt AND EXISTS ${TORCH_INSTALL_PREFIX}/__init__.py))
  set(lockstep_fmt fmt::fmt-header-only)
endif()

set(LOCKSTEP_HAS_CUDA OFF)
if(TARGET torch_cuda)
  set(LOCKSTEP_HAS_CUDA ON)
  if(NOT cuda_major)
    set(cuda_major ${CUDAToolkit_VERSION_MAJOR})
  endif()
  # c10d's headers embed NCCL's structs, so this has to be the NCCL that LibTorch was built with.
  # A PyTorch from pip has it in a package next door.
  set(beside_torch ${TORCH_INSTALL_PREFIX}/../nvidia/nccl)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${beside_torch}/include REQUIRED)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${beside_torch}/lib REQUIRED)
  cmake_path(GET NCCL_LIBRARY PARENT_PATH NCCL_FOLDER)
  add_library(lockstep_nccl SHARED IMPORTED)
  set_target_properties(lockstep_nccl PROPERTIES
    IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
  include(${CMAKE_CURRENT_LIST_DIR}/CheckNccl.cmake)
endif()

# PyTorch 2.11.0 exports a std::filesystem::remove_all that crashes. The first library to define a
# symbol wins, so every program names the real one before LibTorch.
set(lockstep_libstdcxx_first LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
