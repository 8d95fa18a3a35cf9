lockstep_rank_suite(sharding
  changes_test.cpp devices_test.cpp equivalence_test.cpp sampler_test.cpp uneven_test.cpp)
lockstep_rank_tests(sharding PATHS ${host_paths} ${device_paths})
lockstep_rank_tests(sharding PATHS window RANKS 5 8 FILTER Sampler.NoPaddingIsScored)
