# Defines LibTorch's targets for the CUDA PyTorch from pip in the folder LOCKSTEP_TORCH_WHEEL, with
# the CUDA headers of the wheels beside it. LibTorch's own CMake files would ask for the CUDA Toolkit.

set(TORCH_INSTALL_PREFIX ${LOCKSTEP_TORCH_WHEEL})
set(Torch_DIR ${TORCH_INSTALL_PREFIX}/share/cmake/Torch)
file(STRINGS ${TORCH_INSTALL_PREFIX}/version.py Torch_VERSION REGEX "^__version__")
string(REGEX MATCH "([0-9]+)\\.([0-9]+)\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
set(Torch_VERSION_MAJOR ${CMAKE_MATCH_1})
set(Torch_VERSION_MINOR ${CMAKE_MATCH_2})

cmake_path(SET cuda_wheels NORMALIZE ${TORCH_INSTALL_PREFIX}/../nvidia/cu13)
set(CUDAToolkit_INCLUDE_DIRS ${cuda_wheels}/include ${cuda_wheels}/include/cccl)
if(NOT EXISTS ${cuda_wheels}/include/crt OR NOT EXISTS ${cuda_wheels}/include/cccl)
  message(FATAL_ERROR "Expected CUDA 13's headers in ${cuda_wheels}/include. Install a CUDA 13 build "
    "of PyTorch together with 'cuda-toolkit[cccl,crt,nvml]'.")
endif()

foreach(library c10 c10_cuda torch torch_cpu torch_cuda)
  add_library(${library} SHARED IMPORTED)
  set_target_properties(${library} PROPERTIES IMPORTED_LOCATION ${TORCH_INSTALL_PREFIX}/lib/lib${library}.so)
endforeach()
target_include_directories(torch INTERFACE ${TORCH_INSTALL_PREFIX}/include
  ${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED)
# Nothing refers to the CUDA kernels by name: they register themselves when they are loaded.
target_link_libraries(torch INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:torch_cuda>,--pop-state" torch_cpu c10_cuda c10)
