# Defines LibTorch's targets for the PyTorch from pip in the folder LOCKSTEP_TORCH_WHEEL, with the CUDA
# headers of the wheels beside it and in the folders LOCKSTEP_CUDA_WHEELS. LibTorch's own CMake files
# would ask for the CUDA Toolkit.

set(TORCH_INSTALL_PREFIX ${LOCKSTEP_TORCH_WHEEL})
set(Torch_DIR ${TORCH_INSTALL_PREFIX}/share/cmake/Torch)
file(STRINGS ${TORCH_INSTALL_PREFIX}/version.py Torch_VERSION REGEX "^__version__")
string(REGEX MATCH "([0-9]+)\\.([0-9]+)\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
set(Torch_VERSION_MAJOR ${CMAKE_MATCH_1})
set(Torch_VERSION_MINOR ${CMAKE_MATCH_2})

if(Torch_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "Expected PyTorch 2.10 or later, got ${Torch_VERSION}. Upgrade it.")
endif()

foreach(library c10 c10_cuda torch torch_cpu torch_cuda)
  if(EXISTS ${TORCH_INSTALL_PREFIX}/lib/lib${library}.so)
    add_library(${library} SHARED IMPORTED)
    set_target_properties(${library} PROPERTIES IMPORTED_LOCATION ${TORCH_INSTALL_PREFIX}/lib/lib${library}.so)
  endif()
endforeach()
target_include_directories(torch INTERFACE ${TORCH_INSTALL_PREFIX}/include
  ${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include)
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED)
if(NOT TARGET torch_cuda)
  target_link_libraries(torch INTERFACE torch_cpu c10)
  return()
endif()

cmake_path(GET TORCH_INSTALL_PREFIX PARENT_PATH beside_torch)
set(CUDAToolkit_INCLUDE_DIRS "")
foreach(folder IN LISTS beside_torch LOCKSTEP_CUDA_WHEELS)
  file(GLOB headers ${folder}/nvidia/cu*/include ${folder}/nvidia/cu*/include/cccl)
  list(APPEND CUDAToolkit_INCLUDE_DIRS ${headers})
endforeach()
foreach(header crt/host_config.h nv/target)
  unset(found)
  find_file(found ${header} PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE)
  if(NOT found)
    message(FATAL_ERROR "Expected CUDA's ${header} in ${beside_torch}/nvidia. Install "
      "'cuda-toolkit[cccl,crt,nvml]' beside PyTorch.")
  endif()
endforeach()
target_include_directories(torch INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
file(STRINGS ${TORCH_INSTALL_PREFIX}/version.py cuda_major REGEX "^cuda")
string(REGEX MATCH "[0-9]+" cuda_major "${cuda_major}")
find_library(CUDA_RUNTIME libcudart.so.${cuda_major} REQUIRED
  HINTS ${beside_torch}/nvidia/cu${cuda_major}/lib ${beside_torch}/nvidia/cuda_runtime/lib)
# Nothing refers to the CUDA kernels by name: they register themselves when they are loaded.
target_link_libraries(torch INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:torch_cuda>,--pop-state" torch_cpu c10_cuda c10 ${CUDA_RUNTIME})
