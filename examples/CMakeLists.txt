find_package(ZLIB REQUIRED)

# These programs spend their time in libraries, and would spend more being optimised.
add_compile_options(-O0)

add_library(example_support STATIC support/program.cpp)
target_link_libraries(example_support PUBLIC
  lockstep_settings lockstep::lockstep CLI11::CLI11 nlohmann_json::nlohmann_json)

# A program that uses the library as any other would: through its public headers.
function(lockstep_example name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE example_support)
endfunction()

# The tests train on these images too.
add_library(example_images STATIC train_classifier/images.cpp)
target_link_libraries(example_images PUBLIC lockstep_settings torch PRIVATE ZLIB::ZLIB)

lockstep_example(train_classifier train_classifier/main.cpp)
target_link_libraries(train_classifier PRIVATE example_images)
lockstep_example(train_contrastive train_contrastive/main.cpp)
lockstep_example(train_multimodal train_multimodal/main.cpp)

add_subdirectory(evaluation)
