# The real probe, on the test device and back end.
add_executable(fake_probe fake_probe.cpp)
target_link_libraries(fake_probe PRIVATE lockstep_probe test_paths)
add_executable(doctor_under doctor_under.cpp)
target_link_libraries(doctor_under PRIVATE lockstep_launch)

lockstep_process_suite(launcher launcher_test.cpp stopping_test.cpp)
target_link_libraries(launcher_test PRIVATE lockstep_launch)
lockstep_process_suite(hosts hosts_test.cpp)
target_compile_definitions(hosts_test PRIVATE LOCKSTEP_TWO_HOSTS="${two_hosts}")
lockstep_process_suite(doctor doctor_test.cpp)

# The machine's own GPUs, where it has some.
add_test(NAME doctor.this_machine COMMAND launcher doctor)
set_tests_properties(doctor.this_machine PROPERTIES LABELS gpu TIMEOUT 1200
  ENVIRONMENT XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR})
