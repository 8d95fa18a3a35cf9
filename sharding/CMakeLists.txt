lockstep_component(sharding
  SOURCES
    src/autocast.cpp
    src/buckets.cpp
    src/data_parallel.cpp
    src/gradient_hook.cpp
    src/gradients.cpp
    src/replica.cpp
    src/replica_of.cpp
    src/sampler.cpp
    src/stepper.cpp
    src/usage.cpp
  LIBRARIES lockstep_comm)
