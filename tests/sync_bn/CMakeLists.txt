# differentiable_test.cpp is last: once a sub-group can be joined, buckets wait for the end of
# backward, and training_test.cpp checks that they do not.
lockstep_rank_suite(sync_bn layers_test.cpp changes_test.cpp statistics_test.cpp training_test.cpp
  differentiable_test.cpp)
lockstep_rank_tests(sync_bn
  QUICK window.1 window.4 cuda-staging.2 cuda-nccl.2
  FULL window.2 window.3 mpi.2 mpi.3 nodes.3 nodes.4 hosts.3 hosts.4 cuda-staging.1 cuda-nccl.3 cuda-nccl.4)
# A group of more than eight merges its statistics in another way.
lockstep_rank_tests(sync_bn QUICK window.9 FULL cuda-nccl.9 FILTER SyncBn.Matches*:SyncBn.ALarge*:Step.*)
