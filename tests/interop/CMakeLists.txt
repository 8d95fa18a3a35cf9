# Lockstep's side of ./dev interop.
add_executable(interop_tool EXCLUDE_FROM_ALL tool.cpp)
target_link_libraries(interop_tool PRIVATE lockstep lockstep_settings CLI11::CLI11)
