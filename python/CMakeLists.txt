# The package `lockstep`: whole in the build's python/ folder, and installed as a wheel's contents.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${TORCH_INSTALL_PREFIX}/lib REQUIRED)
set(package ${CMAKE_CURRENT_BINARY_DIR}/lockstep)

# With the pybind11 among PyTorch's headers, since stores and back ends cross between the modules.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
Python_add_library(python_core MODULE WITH_SOABI ${sources})
target_link_libraries(python_core PRIVATE lockstep_internal ${TORCH_PYTHON_LIBRARY})
target_compile_definitions(python_core PRIVATE AT_PER_OPERATOR_HEADERS)
target_link_options(python_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(python_core PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

file(CONFIGURE OUTPUT ${package}/_built_for.py CONTENT [[
VERSION = "${PROJECT_VERSION}"
TORCH = "${Torch_VERSION}"
CUDA = "${cuda_major}"
]])
get_filename_component(site_packages ${TORCH_INSTALL_PREFIX} DIRECTORY)
add_custom_command(OUTPUT ${package}/_core.pyi DEPENDS python_core packaging/make_stub.py
  COMMAND ${CMAKE_COMMAND} -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/packaging/make_stub.py
    ${CMAKE_CURRENT_BINARY_DIR} ${site_packages})
add_custom_target(python_stub ALL DEPENDS ${package}/_core.pyi)

file(GLOB modules CONFIGURE_DEPENDS lockstep/*)
list(FILTER modules EXCLUDE REGEX __pycache__)
foreach(module IN LISTS modules)
  cmake_path(GET module FILENAME name)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()

if(NOT SKBUILD)
  # What an installation would have, so that PyTorch finds the back end.
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/lockstep_backend ${package}_backend SYMBOLIC)
  file(WRITE ${package}_torch.dist-info/METADATA "Name: lockstep-torch\nVersion: ${PROJECT_VERSION}\n")
  file(WRITE ${package}_torch.dist-info/entry_points.txt "[torch.backends]\nlockstep = lockstep_backend:register\n")
  return()
endif()

# The programs lie in the package as in an installation, and find PyTorch in the package next door.
foreach(place python_core:. lockstep:lib launcher:bin launcher_bench:libexec/lockstep
    launcher_probe:libexec/lockstep launcher_score:libexec/lockstep)
  string(REGEX MATCH "(.*):(.*)" _ ${place})
  set(target ${CMAKE_MATCH_1})
  set(folder lockstep/${CMAKE_MATCH_2})
  file(RELATIVE_PATH up /${folder} /)
  set_property(TARGET ${target} PROPERTY INSTALL_RPATH
    $ORIGIN/${up}/lockstep/lib $ORIGIN/${up}/torch/lib $ORIGIN/${up}/nvidia/nccl/lib
    $ORIGIN/${up}/nvidia/cu13/lib $ORIGIN/${up}/nvidia/cuda_runtime/lib)
  # As in PyTorch's own libraries: a RUNPATH would lose to an older CUDA on LD_LIBRARY_PATH.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  install(TARGETS ${target} RUNTIME DESTINATION ${folder} LIBRARY DESTINATION ${folder})
endforeach()
# A wheel cannot hold links.
set_property(TARGET lockstep PROPERTY VERSION)
set_property(TARGET lockstep PROPERTY SOVERSION)
foreach(library hwy::hwy simdjson::simdjson)
  get_target_property(type ${library} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    install(IMPORTED_RUNTIME_ARTIFACTS ${library} DESTINATION lockstep/lib)
  endif()
endforeach()
if(DEFLATE_LIBRARY MATCHES "[.]so$")
  file(REAL_PATH ${DEFLATE_LIBRARY} deflate_file)
  install(FILES ${deflate_file} DESTINATION lockstep/lib RENAME libdeflate.so.0)
endif()
install(FILES ${package}/_built_for.py ${package}/_core.pyi DESTINATION lockstep)
install(FILES lockstep_program.py DESTINATION .)
