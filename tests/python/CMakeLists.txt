# The Python suite. ranks/, backend/ and trainer/ run on every rank of a job, and jobs/ starts programs of its own.

add_executable(resume_in_cpp jobs/resume_in_cpp.cpp)
target_link_libraries(resume_in_cpp PRIVATE lockstep lockstep_settings)
target_compile_definitions(resume_in_cpp PRIVATE AT_PER_OPERATOR_HEADERS)
add_dependencies(gpu_kit python_core)

# transformers would otherwise download CUDA kernels, which the mock cannot run.
function(lockstep_pytest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MARKS" "START;TESTS;LABELS;VARIABLES")
  add_test(NAME python.${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMAND ${arg_START} ${Python_EXECUTABLE} -m pytest ${arg_TESTS} -m ${arg_MARKS}
      --junit-xml=${results}/python.${name}.xml)
  set_tests_properties(python.${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 1800 SKIP_RETURN_CODE 77
    ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;USE_HUB_KERNELS=0;${arg_VARIABLES}"
    ENVIRONMENT_MODIFICATION
      "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin;PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endfunction()

# A rank that has failed a test could not go on in step with the others.
set(on_ranks TESTS ranks --exitfirst)
set(quick MARKS "not full")
set(whole MARKS "full or not full")
set(run START $<TARGET_FILE:launcher> run -n)

lockstep_pytest(ranks.1 ${on_ranks} ${quick} LABELS full)
lockstep_pytest(ranks.2 ${run} 2 ${on_ranks} ${whole} LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(ranks.3 ${run} 3 ${on_ranks} ${quick} VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(gloo.3 START ${two_hosts} ${CMAKE_CURRENT_SOURCE_DIR}/on_two_hosts.sh ${on_ranks} ${quick}
  LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
set(on_backend TESTS backend --exitfirst ${quick})
set(scripts TESTS backend/test_scripts.py --exitfirst ${whole})
lockstep_pytest(backend.1 ${run} 1 ${on_backend} LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(backend.2 ${run} 2 ${on_backend} LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(backend.3 ${run} 3 ${on_backend} VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(backend.gloo.3 START ${two_hosts} ${CMAKE_CURRENT_SOURCE_DIR}/on_two_hosts.sh ${on_backend}
  LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
set(trainers TESTS trainer --exitfirst ${quick})
lockstep_pytest(trainer.1 ${trainers} LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(trainer.2 ${run} 2 ${trainers} LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(trainer.3 ${run} 3 ${trainers} VARIABLES CUDA_VISIBLE_DEVICES=)
lockstep_pytest(jobs TESTS jobs ${quick} VARIABLES CUDA_VISIBLE_DEVICES=)
# The longest starts first. Its few processes also compile the bytecode that many ranks then share.
set_tests_properties(python.jobs PROPERTIES COST 200)
# Together, the long jobs would miss their deadline on a slow machine.
set(long_jobs MARKS full LABELS full VARIABLES CUDA_VISIBLE_DEVICES=)
set(examples jobs/test_examples.py jobs/test_offload_example.py jobs/test_two_lines.py)
lockstep_pytest(examples.full TESTS ${examples} ${long_jobs})
list(TRANSFORM examples PREPEND --ignore=)
lockstep_pytest(jobs.full TESTS jobs ${examples} ${long_jobs})
if(LOCKSTEP_HAS_CUDA)
  lockstep_pytest(cuda.2 ${run} 2 --share-gpus ${on_ranks} ${quick} LABELS gpu)
  set_tests_properties(python.cuda.2 PROPERTIES COST 100)
  lockstep_pytest(backend.cuda.2 ${run} 2 --share-gpus ${on_backend} LABELS gpu)
  lockstep_pytest(current_gpu TESTS jobs/test_current_gpu.py ${quick} LABELS gpu)
  lockstep_pytest(trainer.cuda.2 ${run} 2 --share-gpus ${trainers} LABELS gpu)
  lockstep_pytest(backend.staging.2 ${run} 2 --share-gpus ${on_backend} LABELS gpu full
    VARIABLES LOCKSTEP_LINK=staging)
  set(two_lines TESTS jobs/test_two_lines.py VARIABLES MOCK_CUDA_GPUS=3)
  lockstep_pytest(two_lines.cuda ${two_lines} ${quick} LABELS gpu)
  lockstep_pytest(two_lines.cuda.full ${two_lines} MARKS full LABELS gpu full)
  lockstep_pytest(offload.cuda TESTS jobs/test_offload_profile.py ${quick} LABELS gpu)
  lockstep_pytest(offload.cuda.full TESTS jobs/test_offload_example.py MARKS full LABELS gpu full)
  lockstep_pytest(notebooks.cuda TESTS jobs/test_notebooks.py ${whole} LABELS gpu full VARIABLES MOCK_CUDA_GPUS=t4,t4)
  # Here on the CPU too, since DETR loads only beside a CUDA build.
  foreach(ranks 1 2 3)
    lockstep_pytest(scripts.${ranks} ${run} ${ranks} ${scripts} LABELS gpu full VARIABLES CUDA_VISIBLE_DEVICES=)
  endforeach()
  lockstep_pytest(scripts.cuda.2 ${run} 2 --share-gpus ${scripts} LABELS gpu full)
  lockstep_pytest(cuda.3 ${run} 3 --share-gpus ${on_ranks} ${quick} LABELS gpu full VARIABLES MOCK_CUDA_GPUS=3)
endif()
