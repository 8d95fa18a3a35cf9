cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 DESCRIPTION "The multi-GPU layer for LibTorch" LANGUAGES CXX)

option(LOCKSTEP_BUILD_EXAMPLES "Build the example programs" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
# -O3 takes much longer on LibTorch's headers. The files with hot loops ask for it themselves.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/Dependencies.cmake)
include(cmake/Component.cmake)

# The library that programs link. Each folder below adds its objects and public headers to it.
add_library(lockstep SHARED)
add_library(lockstep::lockstep ALIAS lockstep)
target_compile_features(lockstep PUBLIC cxx_std_20)
target_include_directories(lockstep PUBLIC include)
target_link_libraries(lockstep PUBLIC torch)

# The same objects with their private symbols in reach, for the tests and the self-test.
add_library(lockstep_internal STATIC)
target_include_directories(lockstep_internal PUBLIC include)

add_subdirectory(comm)
add_subdirectory(launch)
add_subdirectory(metrics)
add_subdirectory(sharding)
add_subdirectory(sync_bn)

if(LOCKSTEP_BUILD_EXAMPLES OR LOCKSTEP_BUILD_TESTS)
  add_subdirectory(examples)
endif()
if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
