# Your own program links cuembed::cuembed. These reuse the tests' compiled operations.
function(cuembed_add_example source expected_output)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE cuembed_precompiled)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/examples)
  cuembed_set_warnings(${name})
  add_test(NAME example.${name} COMMAND ${name})
  set_tests_properties(example.${name} PROPERTIES PASS_REGULAR_EXPRESSION "^${expected_output}\n$")
endfunction()

cuembed_add_example(lookup.cpp [=[\[1 2\]\[6 7\]]=])
cuembed_add_example(training_step.cpp "row 5 gets 9\nrow 42 gets 3\nrow 700 gets 6")

if(CUEMBED_WITH_CUDA)
  cuembed_add_example(gpu_step.cu "row 7 gets 32, row 8 gets 0")
  if(NOT CUEMBED_REQUIRE_GPU)
    set_tests_properties(example.gpu_step PROPERTIES
      SKIP_REGULAR_EXPRESSION "driver version is insufficient;no CUDA-capable device")
  endif()
endif()
