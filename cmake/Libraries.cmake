# Finds each C++ library in a version that is new enough. `pip install` cannot ask the user for one, so
# there a missing library comes from apt, into the build folder and without root, or else from its source.

include(FetchContent)

# Each has its CMake package, its least version, Debian's name for it, its repository and a release.
set(lockstep_libraries
  "CLI11 2.1 libcli11-dev CLIUtils/CLI11 v2.4.1"
  "fmt 9.1 libfmt-dev fmtlib/fmt 10.1.1"
  "hwy 1.0.3 libhwy-dev google/highway 1.2.0"
  "nlohmann_json 3.11 nlohmann-json3-dev nlohmann/json v3.11.3"
  "simdjson 3.0 libsimdjson-dev simdjson/simdjson v3.12.3")

macro(lockstep_read_library line)
  string(REGEX MATCH "(.+) (.+) (.+) (.+) (.+)" _ "${line}")
  set(name ${CMAKE_MATCH_1})
  set(least ${CMAKE_MATCH_2})
  set(debian ${CMAKE_MATCH_3})
  set(repository ${CMAKE_MATCH_4})
  set(release ${CMAKE_MATCH_5})
endmacro()

# Sets `folder` to that of a package that is new enough, and `seen` to the versions that there are.
# No package has the version that it asks for, so none is loaded, and a fetched one can take its place.
function(lockstep_locate name least)
  set(given ${${name}_DIR})
  find_package(${name} 9999 CONFIG QUIET HINTS ${given})
  set(folder "" PARENT_SCOPE)
  set(seen "${${name}_CONSIDERED_VERSIONS}" PARENT_SCOPE)
  foreach(config version IN ZIP_LISTS ${name}_CONSIDERED_CONFIGS ${name}_CONSIDERED_VERSIONS)
    if(version VERSION_GREATER_EQUAL least)
      cmake_path(GET config PARENT_PATH config)
      set(folder ${config} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

function(lockstep_unpack_from_apt folder)
  file(MAKE_DIRECTORY ${folder}/lists/partial ${folder}/archives/partial)
  # Without a status, apt also fetches the libraries that those packages link to.
  set(apt apt-get -qq -o Debug::NoLocking=1 -o Dir::Cache=${folder} -o Dir::State::Lists=${folder}/lists
    -o Dir::State::Status=/dev/null)
  execute_process(COMMAND ${apt} update ERROR_QUIET)
  foreach(package IN LISTS ARGN)
    execute_process(COMMAND ${apt} install --download-only --no-install-recommends ${package} ERROR_QUIET)
  endforeach()
  file(GLOB archives ${folder}/archives/*.deb)
  list(FILTER archives INCLUDE REGEX "/(libcli11|libdeflate|libfmt|libhwy|libsimdjson|nlohmann)[^/]*$")
  foreach(archive IN LISTS archives)
    execute_process(COMMAND dpkg-deb -x ${archive} ${folder} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endfunction()

function(lockstep_fetch name repository release)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  foreach(setting BUILD_SHARED_LIBS BUILD_TESTING CMAKE_UNITY_BUILD HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES
      HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
    set(${setting} OFF)
  endforeach()
  # The folder that does not exist keeps FetchContent from adding the library's own files to the wheel.
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${release}
    GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source BINARY_DIR binary)
  add_subdirectory(${source} ${binary} EXCLUDE_FROM_ALL SYSTEM)
  if(NOT TARGET ${name}::${name})
    add_library(${name}::${name} ALIAS ${name})
  endif()
endfunction()

if(LOCKSTEP_USE_APT)
  set(missing "")
  foreach(library IN LISTS lockstep_libraries)
    lockstep_read_library(${library})
    lockstep_locate(${name} ${least})
    if(NOT folder)
      list(APPEND missing ${debian})
    endif()
  endforeach()
  find_file(deflate_header libdeflate.h NO_CACHE)
  if(NOT deflate_header)
    list(APPEND missing libdeflate-dev)
  endif()
  if(missing)
    lockstep_unpack_from_apt(${PROJECT_BINARY_DIR}/packages ${missing})
    # CMake knows Debian's folders only if the compiler is the system's.
    file(GLOB multiarch ${PROJECT_BINARY_DIR}/packages/usr/lib/*/cmake)
    list(APPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/packages/usr ${multiarch})
  endif()
endif()

set(problems "")
foreach(library IN LISTS lockstep_libraries)
  lockstep_read_library(${library})
  lockstep_locate(${name} ${least})
  if(folder)
    set(${name}_DIR ${folder} CACHE PATH "The folder of ${name}'s CMake package" FORCE)
    find_package(${name} REQUIRED CONFIG)
  elseif(LOCKSTEP_FETCH_LIBRARIES)
    message(STATUS "Fetching ${name} ${release}, since Lockstep needs ${least} or later")
    lockstep_fetch(${name} ${repository} ${release})
  else()
    list(APPEND seen none)
    list(GET seen 0 seen)
    string(APPEND problems "\n  ${name} ${least} or later, which Debian and Ubuntu call ${debian}; got ${seen}")
  endif()
endforeach()
# Debian 12 and Ubuntu 22.04 have no CMake package for libdeflate, and any version will do.
find_path(DEFLATE_INCLUDE_DIR libdeflate.h)
find_library(DEFLATE_LIBRARY deflate)
add_library(lockstep_deflate INTERFACE IMPORTED)
if(DEFLATE_INCLUDE_DIR AND DEFLATE_LIBRARY)
  target_include_directories(lockstep_deflate INTERFACE ${DEFLATE_INCLUDE_DIR})
  target_link_libraries(lockstep_deflate INTERFACE ${DEFLATE_LIBRARY})
elseif(LOCKSTEP_FETCH_LIBRARIES)
  lockstep_fetch(libdeflate_static ebiggers/libdeflate v1.23)
  target_link_libraries(lockstep_deflate INTERFACE libdeflate_static)
else()
  string(APPEND problems "\n  libdeflate, which Debian and Ubuntu call libdeflate-dev; got none")
endif()
if(problems)
  message(FATAL_ERROR "Expected these libraries:${problems}\nInstall them, or name their prefix in "
    "CMAKE_PREFIX_PATH. -DLOCKSTEP_FETCH_LIBRARIES=ON fetches them.")
endif()
