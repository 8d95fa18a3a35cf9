lockstep_rank_suite(sync_bn layers_test.cpp statistics_test.cpp training_test.cpp)
lockstep_rank_tests(sync_bn PATHS ${host_paths} ${device_paths})
