lockstep_rank_suite(sharding
  changes_test.cpp devices_test.cpp drift_test.cpp equivalence_test.cpp fillers_test.cpp
  passes_test.cpp sampler_test.cpp uneven_test.cpp)
lockstep_rank_tests(sharding
  QUICK window.1 window.3 cuda-staging.2 cuda-nccl.2
  FULL window.2 hosts.3 window.4 messages.2 mpi.2 mpi.3 mpi.4 nodes.3 nodes.4 hosts.4
    cuda-staging.1 cuda-staging.3 cuda-nccl.3 cuda-nccl.4)
lockstep_rank_tests(sharding FULL window.5 window.8 FILTER Sampler.NoPaddingIsScored)

lockstep_rank_suite(resumable checkpoint_faults_test.cpp checkpoint_format_test.cpp
  checkpoint_test.cpp folder_test.cpp memory_test.cpp mix_test.cpp optimizer_test.cpp
  run_state_test.cpp weights_test.cpp)
lockstep_rank_tests(resumable
  QUICK window.1 window.3 cuda-nccl.2
  FULL window.2 window-mpirun.3 window.4 nodes.3 cuda-staging.1 cuda-staging.2 cuda-nccl.3)

# A training program whose calls to the file system can be watched, and be its last.
lockstep_rank_suite(doomed_training doomed_training.cpp)
foreach(call fsync mkdir pwrite rename rmdir unlink)
  target_link_options(doomed_training_test PRIVATE LINKER:--wrap=${call})
endforeach()
lockstep_process_suite(crashes crashes_test.cpp FULL)
lockstep_only_for_full(doomed_training_test)
