find_package(ZLIB REQUIRED)

add_library(example_support STATIC support/program.cpp)
target_link_libraries(example_support PUBLIC
  lockstep_settings lockstep::lockstep CLI11::CLI11 nlohmann_json::nlohmann_json)

# A program that uses the library as any other would: through its public headers.
function(lockstep_example name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE example_support)
endfunction()
