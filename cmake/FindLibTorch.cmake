# Finds LibTorch where CMAKE_PREFIX_PATH or Torch_DIR says, or else in the folders given, or else in
# the PyTorch of the `python3` on the PATH. A macro, since LibTorch's CMake files set variables.
macro(lockstep_find_torch)
  if(NOT TARGET torch OR NOT TORCH_INSTALL_PREFIX)
    # Without importing it, which takes seconds.
    execute_process(
      COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE lockstep_python_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST} AND NOT EXISTS /dev/nvidiactl)
      # A CUDA LibTorch would look for a GPU, and then guess at ones that the toolkit may not know.
      set(TORCH_CUDA_ARCH_LIST 8.9)
    endif()
    find_package(Torch 2.10 HINTS ${ARGN} ${lockstep_python_torch})
    if(NOT Torch_FOUND)
      message(FATAL_ERROR "Lockstep needs LibTorch 2.10 or later. Run `pip install torch`, or name "
        "a LibTorch with -DCMAKE_PREFIX_PATH=/path/to/libtorch.")
    endif()
  endif()
endmacro()
