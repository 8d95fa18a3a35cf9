# The mock GPUs of docs/mock-gpus.md. Their NVML is in every build, and the rest with LOCKSTEP_MOCK_GPU.

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${mock_folder})
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(CMAKE_UNITY_BUILD OFF)

add_library(mock_nvml SHARED cards.cpp nvml.cpp)
target_link_libraries(mock_nvml PRIVATE lockstep_settings)
set_target_properties(mock_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
if(NOT LOCKSTEP_MOCK_GPU)
  return()
endif()

# It is preloaded into every process, so it takes only headers from LibTorch.
add_library(mock_cuda SHARED
  cards.cpp devices.cpp kernels.cpp memory.cpp nccl_calls.cpp nccl_comm.cpp report.cpp streams.cpp)
target_include_directories(mock_cuda PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(mock_cuda SYSTEM PRIVATE
  $<TARGET_PROPERTY:torch,INTERFACE_INCLUDE_DIRECTORIES> ${NCCL_INCLUDE_DIR})
target_compile_options(mock_cuda PRIVATE
  $<TARGET_PROPERTY:lockstep_settings,INTERFACE_COMPILE_OPTIONS> -O2)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(mock_operators MODULE cpu_kernels.cpp operators.cpp)
target_link_libraries(mock_operators PRIVATE mock_cuda lockstep_settings torch)
target_compile_definitions(mock_operators PRIVATE AT_PER_OPERATOR_HEADERS)
set_target_properties(mock_operators PROPERTIES UNITY_BUILD ${LOCKSTEP_UNITY_BUILD})

configure_file(run.sh ${mock_folder}/run COPYONLY)
add_custom_target(mock_gpus)
add_dependencies(mock_gpus mock_nvml mock_operators)

add_test(NAME mock COMMAND python ${CMAKE_CURRENT_SOURCE_DIR}/check.py)
set_tests_properties(mock PROPERTIES LABELS "gpu;mock;full" TIMEOUT 600)
