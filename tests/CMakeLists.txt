find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# Tests spend their time in LibTorch, and would spend more being optimised.
add_compile_options(-O0)

# The pretended nodes, device and NCCL. See support/paths.h.
add_library(test_paths STATIC support/paths.cpp support/test_backend.cpp support/test_device.cpp)
target_link_libraries(test_paths PUBLIC lockstep_internal)

add_library(test_ranks STATIC support/ranks.cpp)
target_link_libraries(test_ranks PUBLIC test_paths GTest::gmock rapidcheck)
target_precompile_headers(test_ranks PRIVATE <torch/torch.h> <gmock/gmock.h> <rapidcheck/gtest.h>)

add_library(test_process STATIC support/process.cpp)
target_link_libraries(test_process PUBLIC lockstep_settings GTest::gmock_main nlohmann_json::nlohmann_json)
target_compile_definitions(test_process PRIVATE
  LOCKSTEP_TEST_DRIVER="${PROJECT_BINARY_DIR}/tests/fake_driver"
  LOCKSTEP_TEST_PROGRAMS="${PROJECT_BINARY_DIR}/bin:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

add_library(fake_nvml SHARED support/fake_nvml.cpp)
target_link_libraries(fake_nvml PRIVATE lockstep_settings)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fake_driver)
# A CUDA Toolkit may come without NVML's header, which only this check needs.
find_file(NVML_HEADER nvml.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(LOCKSTEP_HAS_CUDA AND NVML_HEADER)
  target_sources(test_paths PRIVATE support/nvml_declarations.cpp)
endif()

# What `ctest -L gpu` needs.
add_custom_target(gpu_tests)
add_dependencies(gpu_tests launcher launcher_probe)

set(two_hosts ${CMAKE_CURRENT_SOURCE_DIR}/support/two_hosts.sh)
set(host_paths window mpi nodes hosts)
set(device_paths staging link cuda-staging cuda-nccl)

# A program whose tests run on every rank of a real job. See support/ranks.h.
function(lockstep_rank_suite name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE test_ranks)
  lockstep_reuse_precompiled_headers(${name}_test test_ranks)
  # A precompiled header serves only code that is compiled as it was.
  target_compile_options(${name}_test PRIVATE -fPIC)
  set_target_properties(${name}_test PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()

# Runs a suite as the tests <name>.<path>.<ranks>; at 1 to 4 ranks unless RANKS says otherwise.
function(lockstep_rank_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILTER" "PATHS;RANKS")
  if(NOT arg_RANKS)
    set(arg_RANKS 1 2 3 4)
  endif()
  if(NOT arg_FILTER)
    set(arg_FILTER *)
  endif()
  foreach(path IN LISTS arg_PATHS)
    foreach(ranks IN LISTS arg_RANKS)
      # With fewer ranks, these paths are the same as others.
      if((path MATCHES "mpi|link|nccl" AND ranks LESS 2) OR (path MATCHES "nodes|hosts" AND ranks LESS 3))
        continue()
      endif()
      set(test ${name}.${path}.${ranks})
      set(start $<TARGET_FILE:launcher> run -n ${ranks})
      set(variables LOCKSTEP_TEST_PATH=${path})
      if(path STREQUAL hosts)
        set(start ${two_hosts} ${start} --hosts node-a:2,node-b:2 -x "RC_PARAMS=seed=2 max_success=20")
        set(variables LOCKSTEP_TEST_PATH=nodes)
      endif()
      add_test(NAME ${test} COMMAND ${start} $<TARGET_FILE:${name}_test>
        --gtest_brief=1 --gtest_filter=${arg_FILTER})
      set_tests_properties(${test} PROPERTIES ENVIRONMENT ${variables} TIMEOUT 300 SKIP_RETURN_CODE 77)
      if(path MATCHES cuda)
        set_tests_properties(${test} PROPERTIES LABELS gpu)
        add_dependencies(gpu_tests ${name}_test)
      endif()
    endforeach()
  endforeach()
endfunction()

# A suite that runs in one process, and may start programs. See support/process.h.
function(lockstep_process_suite name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE test_process)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

add_subdirectory(comm)
add_subdirectory(metrics)
add_subdirectory(sharding)
add_subdirectory(sync_bn)
add_subdirectory(examples)
add_subdirectory(launch)
add_subdirectory(docs)
