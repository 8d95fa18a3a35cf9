lockstep_rank_suite(sharding
  changes_test.cpp devices_test.cpp equivalence_test.cpp sampler_test.cpp uneven_test.cpp)
lockstep_rank_tests(sharding PATHS ${host_paths} ${device_paths})
lockstep_rank_tests(sharding PATHS window RANKS 5 8 FILTER Sampler.NoPaddingIsScored)

lockstep_rank_suite(resumable checkpoint_faults_test.cpp checkpoint_format_test.cpp
  checkpoint_test.cpp memory_test.cpp optimizer_test.cpp)
target_compile_definitions(resumable_test PRIVATE LOCKSTEP_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
lockstep_rank_tests(resumable PATHS window)
lockstep_rank_tests(resumable PATHS nodes link RANKS 3)
lockstep_rank_tests(resumable PATHS staging cuda-staging cuda-nccl RANKS 2)

# A training program whose calls to the file system can be watched, and be its last.
lockstep_rank_suite(doomed_training doomed_training.cpp)
foreach(call fsync mkdir rename rmdir unlink write)
  target_link_options(doomed_training_test PRIVATE LINKER:--wrap=${call})
endforeach()
lockstep_process_suite(crashes crashes_test.cpp)
