find_package(ZLIB REQUIRED)

lockstep_component(sharding
  SOURCES
    src/autocast.cpp
    src/buckets.cpp
    src/claims.cpp
    src/data_parallel.cpp
    src/gradient_hook.cpp
    src/gradient_math.cpp
    src/gradients.cpp
    src/replica.cpp
    src/replica_of.cpp
    src/sampler.cpp
    src/stepper.cpp
    src/stop_signal.cpp
    src/usage.cpp
    src/checkpoint/checkpoints.cpp
    src/checkpoint/disk.cpp
    src/checkpoint/manifest.cpp
    src/checkpoint/model_state.cpp
    src/checkpoint/optimizer_state.cpp
    src/checkpoint/rank_state.cpp
    src/checkpoint/resume.cpp
    src/checkpoint/safetensors.cpp
    src/checkpoint/save.cpp
    src/checkpoint/shelf.cpp
    src/checkpoint/weights.cpp
    src/optimizer/algorithm.cpp
    src/optimizer/fused_update.cpp
    src/optimizer/segments.cpp
    src/optimizer/shard.cpp
    src/optimizer/sharded_optimizer.cpp
    src/optimizer/share_updates.cpp
    src/optimizer/update_rules.cpp
  LIBRARIES lockstep_comm nlohmann_json::nlohmann_json ZLIB::ZLIB)
