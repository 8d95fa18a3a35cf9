# Compiles the C++ samples of the README and the manual, each as the body of a function. The names
# that they take for granted are declared in context.h.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/samples.cpp)
add_custom_command(OUTPUT ${generated} DEPENDS ${pages} samples.awk VERBATIM
  COMMAND awk -v output=${generated} -f ${CMAKE_CURRENT_SOURCE_DIR}/samples.awk ${pages})

# The program of the getting-started page comes along, so that it is linted too.
add_library(doc_samples OBJECT ${generated} ${PROJECT_SOURCE_DIR}/examples/own_project/train.cpp)
target_link_libraries(doc_samples PRIVATE test_ranks)
lockstep_reuse_precompiled_headers(doc_samples test_ranks)
set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS "-Wno-unused;-Wno-unused-parameter")
