find_package(Iconv REQUIRED)

add_library(example_input STATIC input_file.cpp)
target_link_libraries(example_input PRIVATE lockstep_settings Iconv::Iconv)

lockstep_example(eval_detection eval_detection.cpp coco_entries.cpp coco_files.cpp)
lockstep_example(eval_tagging eval_tagging.cpp conll_file.cpp)
target_link_libraries(eval_detection PRIVATE example_input)
target_compile_options(eval_detection PRIVATE -O1) # It parses large files.
target_link_libraries(eval_tagging PRIVATE example_input)

foreach(name eval_language_model eval_segmentation rank_by_uncertainty)
  lockstep_example(${name} ${name}.cpp)
endforeach()
