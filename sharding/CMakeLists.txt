lockstep_component(sharding LIBRARIES lockstep_comm nlohmann_json::nlohmann_json ZLIB::ZLIB)
