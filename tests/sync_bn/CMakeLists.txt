lockstep_rank_suite(sync_bn layers_test.cpp statistics_test.cpp training_test.cpp)
lockstep_rank_tests(sync_bn PATHS ${host_paths} ${device_paths})
# A group of more than eight merges its statistics in another way.
lockstep_rank_tests(sync_bn PATHS window RANKS 9 FILTER SyncBn.Matches*:SyncBn.ALarge*:Step.*)
