foreach(name eval_language_model eval_segmentation rank_by_uncertainty)
  lockstep_example(${name} ${name}.cpp)
endforeach()
