# Lockstep's side of ./dev bench. It times the buckets' sums and the drift check, which are private.
if(LOCKSTEP_WITH_MPI)
  add_executable(contender EXCLUDE_FROM_ALL mpi/buckets.cpp checkpoints.cpp features.cpp main.cpp
    metrics.cpp training.cpp)
  target_link_libraries(contender PRIVATE lockstep_score lockstep_internal MPI::MPI_CXX)
endif()

# For the GPU kit.
add_executable(resnet EXCLUDE_FROM_ALL resnet.cpp)
target_link_libraries(resnet PRIVATE lockstep lockstep_settings)
