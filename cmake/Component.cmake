# What all of the project's own code is compiled with. Private headers are included by their path
# from the project's root.
add_library(lockstep_settings INTERFACE)
target_include_directories(lockstep_settings INTERFACE ${PROJECT_SOURCE_DIR})
# With -pthread, as MPI has it, so that one precompiled header serves all.
target_compile_options(lockstep_settings INTERFACE -pthread -Wall -Wextra -Wpedantic)
target_link_libraries(lockstep_settings INTERFACE ${lockstep_fmt} Threads::Threads)

function(lockstep_reuse_precompiled_headers target source)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${source})
  endif()
endfunction()

# Makes the current folder the target lockstep_<name>, and a part of the library. By default its
# sources are all of those in src/.
function(lockstep_component name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  if(NOT arg_SOURCES)
    file(GLOB_RECURSE arg_SOURCES CONFIGURE_DEPENDS src/*.cpp)
  endif()
  set(target lockstep_${name})
  add_library(${target} OBJECT ${arg_SOURCES})
  target_include_directories(${target} PUBLIC include)
  target_link_libraries(${target} PUBLIC lockstep_settings torch ${arg_LIBRARIES})
  # Spares a file the declarations of the thousands of operators that it does not call.
  target_compile_definitions(${target} PRIVATE AT_PER_OPERATOR_HEADERS)
  if(name STREQUAL comm)
    target_precompile_headers(${target} PRIVATE <ATen/ops/empty.h> <fmt/ranges.h> <future>)
  else()
    lockstep_reuse_precompiled_headers(${target} lockstep_comm)
  endif()

  file(GLOB_RECURSE headers CONFIGURE_DEPENDS include/*.h)
  target_sources(lockstep PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${headers})
  target_link_libraries(lockstep PRIVATE ${target})
  target_link_libraries(lockstep_internal PUBLIC ${target})
endfunction()
