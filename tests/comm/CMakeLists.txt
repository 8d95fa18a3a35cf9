lockstep_rank_suite(comm async_test.cpp checks_test.cpp collectives_test.cpp groups_test.cpp
  tensor_cases.cpp)
lockstep_rank_tests(comm PATHS ${host_paths} ${device_paths})

lockstep_rank_suite(huge huge_test.cpp)
lockstep_rank_tests(huge PATHS window mpi RANKS 2)
