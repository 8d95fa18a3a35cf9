add_executable(launcher src/main.cpp src/open_mpi.cpp)
set_target_properties(launcher PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(launcher PRIVATE lockstep_settings CLI11::CLI11)
target_compile_definitions(launcher PRIVATE
  LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}" LOCKSTEP_VERSION="${PROJECT_VERSION}")
