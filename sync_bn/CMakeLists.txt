lockstep_component(sync_bn
  SOURCES
    src/discovery.cpp
    src/interception.cpp
    src/kernels.cpp
    src/layer.cpp
    src/module.cpp
    src/normalize.cpp
    src/synchronize.cpp
  LIBRARIES lockstep_comm)
