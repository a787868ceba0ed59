function(cuembed_add_example source library expected_output)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/examples)
  cuembed_set_warnings(${name})
  add_test(NAME example.${name} COMMAND ${name})
  set_tests_properties(example.${name} PROPERTIES PASS_REGULAR_EXPRESSION "^${expected_output}\n$")
endfunction()

# Your own program links cuembed::cuembed. Those that can, reuse the tests' compiled operations.
cuembed_add_example(lookup.cpp cuembed_precompiled [=[\[1 2\]\[6 7\]]=])
cuembed_add_example(training_step.cpp cuembed_precompiled
  "row 5 gets 9\nrow 42 gets 3\nrow 700 gets 6")
cuembed_add_example(table_set.cpp cuembed_precompiled "user 7 is 0.75, user 8 is 1, item 5 is 0.75")
cuembed_add_example(group_index.cpp cuembed_precompiled "picked 7, sum 14")
cuembed_add_example(jagged.cpp cuembed_precompiled "pad -1, last 5")
cuembed_add_example(gemv.cpp cuembed_precompiled "score 76")
cuembed_add_example(top_k.cpp cuembed_precompiled "rows 2 1")
cuembed_add_example(quantized.cpp cuembed_precompiled "-30 5 0 -5")
cuembed_add_example(cached.cpp cuembed_precompiled "row 7 is 0.75 after 3 misses")
cuembed_add_example(dynamic.cpp cuembed_precompiled "id -7 is 0.75 among 3 ids")
cuembed_add_example(guide/train.cpp cuembed_precompiled ".*step 2: the first bag sums to 0.5")

if(CUEMBED_WITH_CUDA)
  cuembed_add_example(gpu_step.cu cuembed_precompiled "row 7 gets 32, row 8 gets 0")
  cuembed_add_example(guide/train_gpu.cu cuembed_precompiled "step 2: the first bag sums to 0.5")
  cuembed_add_example(own_optimizer.cu cuembed::cuembed
    "after 2 steps row 7 is -0.5 with a mean of 1.75, row 8 is 0")
  cuembed_add_example(vec_kernels.cu cuembed::cuembed "from -1 to 7")
  if(NOT CUEMBED_REQUIRE_GPU)
    set_tests_properties(example.gpu_step example.train_gpu example.own_optimizer example.vec_kernels
      PROPERTIES SKIP_REGULAR_EXPRESSION "driver version is insufficient;no CUDA-capable device")
  endif()
endif()
