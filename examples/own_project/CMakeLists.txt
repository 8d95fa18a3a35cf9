# A project of its own, to copy. It is not a part of Lockstep's build.
cmake_minimum_required(VERSION 3.25)
project(fit_spiral LANGUAGES CXX)

set(LOCKSTEP_GIT "" CACHE STRING "A git URL to build Lockstep from; by default, use an installed one")
if(LOCKSTEP_GIT)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${LOCKSTEP_GIT} GIT_TAG origin/HEAD)
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE lockstep::lockstep)
