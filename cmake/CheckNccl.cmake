# c10d's options embed NCCL's configuration, which grows from release to release. With a header that
# is older than LibTorch's, LibTorch would write past the end of the options that we allocate.

file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_header_version REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM nccl_header_version REPLACE "^#define [A-Z_]+ +([0-9]+).*" "\\1")
list(JOIN nccl_header_version . nccl_header_version)

try_run(nccl_probe_status nccl_probe_compiled
  SOURCE_FROM_CONTENT libtorch_nccl.cpp [[
    #include <cstdint>
    #include <cstdio>
    namespace torch::cuda::nccl { std::uint64_t version(); }
    int main() {
      const std::uint64_t version = torch::cuda::nccl::version();
      std::printf("%lu.%lu.%lu", version >> 32, version >> 16 & 0xffff, version & 0xffff);
    }]]
  NO_CACHE
  LINK_LIBRARIES torch
  LINK_OPTIONS LINKER:--allow-shlib-undefined
  RUN_OUTPUT_STDOUT_VARIABLE libtorch_nccl_version)

if(NOT nccl_probe_compiled OR NOT nccl_probe_status EQUAL 0)
  message(WARNING "Could not ask LibTorch for its NCCL. Check that it is no newer than the "
    "${nccl_header_version} of ${NCCL_INCLUDE_DIR}/nccl.h.")
elseif(nccl_header_version VERSION_LESS libtorch_nccl_version)
  message(FATAL_ERROR "Expected the nccl.h of NCCL ${libtorch_nccl_version} or later, which LibTorch "
    "was built with, got ${nccl_header_version} in ${NCCL_INCLUDE_DIR}. Name the folder of the right "
    "one with -DNCCL_INCLUDE_DIR=DIR.")
endif()
