# All of the `lockstep` program but its command line. It must not link LibTorch.
file(GLOB sources CONFIGURE_DEPENDS src/doctor/*.cpp src/mpi/*.cpp src/run/*.cpp)
add_library(lockstep_launch STATIC src/hosts.cpp src/processes.cpp ${sources})
target_link_libraries(lockstep_launch PUBLIC lockstep_base nlohmann_json::nlohmann_json)
target_compile_definitions(lockstep_launch PRIVATE LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}")

add_executable(launcher src/main.cpp)
add_executable(lockstep::launcher ALIAS launcher)
set_target_properties(launcher PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(launcher PRIVATE lockstep_launch CLI11::CLI11)
target_compile_definitions(launcher PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
if(LOCKSTEP_HAS_CUDA)
  # A verdict is keyed by NCCL's version, so the launcher has to load the NCCL that the ranks load.
  set_target_properties(launcher PROPERTIES BUILD_RPATH ${NCCL_FOLDER} INSTALL_RPATH ${NCCL_FOLDER})
endif()

# The readers of `lockstep score`. A program that links this also links one form of the library.
file(GLOB sources CONFIGURE_DEPENDS src/score/*.cpp)
add_library(lockstep_score STATIC ${sources})
target_include_directories(lockstep_score PRIVATE $<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(lockstep_score PRIVATE lockstep_base torch simdjson::simdjson Iconv::Iconv)
target_compile_definitions(lockstep_score PRIVATE AT_PER_OPERATOR_HEADERS)
# Command lines take longer to optimise than to parse.
set_source_files_properties(src/main.cpp src/ranks/score.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The programs that it starts as ranks.
add_executable(launcher_score src/ranks/score.cpp)
target_link_libraries(launcher_score PRIVATE lockstep_score lockstep lockstep_settings CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(launcher_probe src/ranks/probe.cpp)
target_link_libraries(launcher_probe PRIVATE lockstep_internal nlohmann_json::nlohmann_json)

add_executable(launcher_bench src/ranks/bench.cpp)
target_link_libraries(launcher_bench PRIVATE lockstep lockstep_settings nlohmann_json::nlohmann_json)
if(LOCKSTEP_WITH_MPI)
  target_sources(launcher_bench PRIVATE src/ranks/mpi/peer.cpp)
  target_link_libraries(launcher_bench PRIVATE MPI::MPI_CXX)
else()
  target_sources(launcher_bench PRIVATE src/ranks/mpi/stub.cpp)
endif()

foreach(helper bench probe score)
  set_target_properties(launcher_${helper} PROPERTIES
    OUTPUT_NAME ${helper} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/lockstep)
endforeach()
