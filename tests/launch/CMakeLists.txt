lockstep_process_suite(launcher launcher_test.cpp output_test.cpp stopping_test.cpp)
lockstep_again_by_mpirun(launcher Stopping.*:Failing.*:Output.*:Run.RankZero*:Run.Tags*-*Lengthened)
target_link_libraries(launcher_test PRIVATE lockstep_launch)
lockstep_process_suite(hosts hosts_test.cpp FULL)
lockstep_process_suite(doctor doctor_test.cpp)

add_executable(profiled profiled.cpp)
target_link_libraries(profiled PRIVATE lockstep lockstep_settings)
target_compile_definitions(profiled PRIVATE AT_PER_OPERATOR_HEADERS)
lockstep_process_suite(profile profile_test.cpp)
add_dependencies(profile_test launcher profiled)
# Another job on the same cores would be a fault of its own.
set_tests_properties(profile PROPERTIES RUN_SERIAL ON)
