cuembed_find_gflags()

add_executable(manual_benchmark
  manual/flags.cpp manual/main.cpp manual/reference.cpp manual/report.cpp manual/workload.cpp)
target_link_libraries(manual_benchmark PRIVATE cuembed_precompiled gflags::gflags)
set_target_properties(manual_benchmark PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/benchmarks)
cuembed_set_warnings(manual_benchmark)

if(CUEMBED_WITH_CUDA)
  # For run.py --pointer-api and group_jagged_gemv.py --variants. They compile kernels again, so
  # they are built only when named.
  foreach(name pointer_api gemv_variants)
    add_library(benchmark_${name} MODULE EXCLUDE_FROM_ALL ${name}.cu)
    target_link_libraries(benchmark_${name} PRIVATE cuembed::hdrs)
    set_target_properties(benchmark_${name} PROPERTIES
      CUDA_VISIBILITY_PRESET hidden
      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/benchmarks)
    cuembed_set_warnings(benchmark_${name})
  endforeach()
endif()

if(BUILD_TESTS)
  # Each checks its results, on the GPU if there is one.
  function(cuembed_test_benchmark name)
    add_test(NAME manual_benchmark.${name} COMMAND manual_benchmark --check_result
      --num_categories 5000 --embed_width=20 --batch_size 300 --hotness 9 --alpha 1.05 ${ARGN})
  endfunction()
  cuembed_test_benchmark(compressed --iterations 2)
  cuembed_test_benchmark(accumulated --noclear_caches --compressed_grad false --use_int64_indices)
  cuembed_test_benchmark(full --noclear_caches --nocompressed_grad --skip_grad_init=false
    --csr_input --weighted_sum --half_embedding_type --fp16_math)
  cuembed_test_benchmark(bad_flag --embed_width 0)
  set_tests_properties(manual_benchmark.bad_flag PROPERTIES
    PASS_REGULAR_EXPRESSION "--embed_width is 0, expected")
endif()
