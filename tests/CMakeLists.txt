# Labels: `gpu` needs a GPU, real or mock; `mock` needs the mock; `full` is for ./dev test --full; and
# `memory` measures memory. The GPU kit takes the `gpu` tests that are neither `mock` nor `full`.

find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# Tests spend their time in LibTorch, and would spend more being optimised.
add_compile_options(-O0)

set(mock_folder ${PROJECT_BINARY_DIR}/tests/mock_cuda/lib)
set(two_hosts ${CMAKE_CURRENT_SOURCE_DIR}/support/two_hosts.sh)
# Each suite's cases, for the count at the end of .ci/run.
set(results ${PROJECT_BINARY_DIR}/tests/results)
# Tests find these beside their programs, so that the GPU kit can take them along.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/data)
foreach(data metrics/references.json sharding/fixtures)
  cmake_path(GET data FILENAME name)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${data} ${PROJECT_BINARY_DIR}/tests/data/${name} SYMBOLIC)
endforeach()

add_library(test_paths STATIC support/gpu_counts.cpp support/paths.cpp)
target_link_libraries(test_paths PUBLIC lockstep_internal)

add_library(test_ranks STATIC support/ranks.cpp)
target_link_libraries(test_ranks PUBLIC test_paths GTest::gmock rapidcheck)
target_precompile_headers(test_ranks PRIVATE <torch/torch.h> <gmock/gmock.h> <rapidcheck/gtest.h>)

add_library(test_process STATIC support/process.cpp)
target_link_libraries(test_process PUBLIC lockstep_settings GTest::gmock_main nlohmann_json::nlohmann_json)
target_compile_definitions(test_process PUBLIC
  LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}"
  LOCKSTEP_ONE_NODE_SLURM="${CMAKE_CURRENT_SOURCE_DIR}/support/one_node_slurm.sh"
  LOCKSTEP_TWO_HOSTS="${two_hosts}"
  LOCKSTEP_TEST_DRIVER="${mock_folder}"
  LOCKSTEP_TEST_PROGRAMS="${PROJECT_BINARY_DIR}/bin:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_precompile_headers(test_process PRIVATE <fmt/format.h> <gmock/gmock.h> <nlohmann/json.hpp>)

# A CUDA Toolkit may come without NVML's header, which only this check needs.
find_file(NVML_HEADER nvml.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(LOCKSTEP_HAS_CUDA AND NVML_HEADER)
  target_sources(test_paths PRIVATE support/nvml_declarations.cpp)
endif()

# Leaves programs out of the default build, for ./dev test --full to make.
add_custom_target(full_tests)
function(lockstep_only_for_full)
  set_target_properties(${ARGN} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(full_tests ${ARGN})
endfunction()

# What the GPU kit takes.
add_custom_target(gpu_kit)
add_dependencies(gpu_kit launcher launcher_bench launcher_probe resnet)

function(lockstep_test_program name support)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE ${support})
  lockstep_reuse_precompiled_headers(${name}_test ${support})
  # A precompiled header serves only code that is compiled as it was.
  target_compile_options(${name}_test PRIVATE -fPIC)
  set_target_properties(${name}_test PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()

# A program whose tests run on every rank of a real job. See support/ranks.h.
function(lockstep_rank_suite name)
  lockstep_test_program(${name} test_ranks ${ARGN})
endfunction()

# Runs a suite as the tests <name>.<path>.<ranks>, for each <path>.<ranks> in QUICK and in FULL. The
# paths are those of support/paths.h.
function(lockstep_rank_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILTER" "QUICK;FULL")
  if(NOT arg_FILTER)
    set(arg_FILTER *)
  endif()
  foreach(job IN LISTS arg_QUICK arg_FULL)
    cmake_path(GET job STEM path)
    string(REGEX MATCH "[0-9]+$" ranks ${job})
    set(start $<TARGET_FILE:launcher> run -n ${ranks} --no-mpirun)
    if(path MATCHES "^(mpi|nodes|hosts|.*-mpirun)$")
      if(NOT LOCKSTEP_WITH_MPI)
        continue()
      endif()
      set(start $<TARGET_FILE:launcher> run -n ${ranks} --mpirun)
      string(REPLACE -mpirun "" path ${path})
    endif()
    set(variables LOCKSTEP_TEST_PATH=${path})
    set(labels "")
    if(path STREQUAL hosts)
      set(start ${two_hosts} ${start} --hosts node-a:2,node-b:2 -x "RC_PARAMS=seed=2 max_success=20")
      set(variables LOCKSTEP_TEST_PATH=nodes)
    elseif(path MATCHES cuda)
      if(NOT LOCKSTEP_HAS_CUDA)
        continue()
      endif()
      list(APPEND labels gpu)
      add_dependencies(gpu_kit ${name}_test)
    endif()
    if(job IN_LIST arg_FULL)
      list(APPEND labels full)
    endif()
    if(LOCKSTEP_MOCK_GPU AND ranks LESS_EQUAL 8)
      list(APPEND variables MOCK_CUDA_GPUS=${ranks} MOCK_CUDA_MEMORY_MB=512)
    endif()
    add_test(NAME ${name}.${job} COMMAND ${start} $<TARGET_FILE:${name}_test> --gtest_brief=1
      --gtest_filter=${arg_FILTER} --gtest_output=json:${results}/${name}.${job}.json)
    set_tests_properties(${name}.${job} PROPERTIES
      ENVIRONMENT "${variables}" LABELS "${labels}" TIMEOUT 600 SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

# A suite that runs in one process, and may start programs. See support/process.h. With FULL, only
# ./dev test --full builds and runs it.
function(lockstep_process_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg FULL "" LABELS)
  lockstep_test_program(${name} test_process ${arg_UNPARSED_ARGUMENTS})
  if(arg_FULL)
    lockstep_only_for_full(${name}_test)
    list(APPEND arg_LABELS full)
  endif()
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1 --gtest_output=json:${results}/${name}.json)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 LABELS "${arg_LABELS}")
endfunction()

# Runs such a suite again, with `lockstep run --mpirun` where it would start ranks directly.
function(lockstep_again_by_mpirun name filter)
  if(LOCKSTEP_WITH_MPI)
    add_test(NAME ${name}.mpirun COMMAND ${name}_test --gtest_brief=1 --gtest_filter=${filter}
      --gtest_output=json:${results}/${name}.mpirun.json)
    set_tests_properties(${name}.mpirun PROPERTIES TIMEOUT 900 LABELS full
      ENVIRONMENT LOCKSTEP_TEST_START=--mpirun)
  endif()
endfunction()

add_subdirectory(mock_cuda)
add_subdirectory(comm)
add_subdirectory(metrics)
add_subdirectory(sharding)
add_subdirectory(sync_bn)
add_subdirectory(examples)
add_subdirectory(launch)
add_subdirectory(gpu)
add_subdirectory(docs)
add_subdirectory(interop)
if(LOCKSTEP_BUILD_PYTHON)
  add_subdirectory(python)
endif()
