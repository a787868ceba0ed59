include(GoogleTest)
cuembed_find_googletest()

add_library(cuembed_test_main STATIC support/main.cpp)
target_include_directories(cuembed_test_main PUBLIC .)
target_include_directories(cuembed_test_main SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(cuembed_test_main PUBLIC CUEMBED_WITH_CUDA=${CUEMBED_WITH_CUDA})
target_link_libraries(cuembed_test_main PUBLIC GTest::gtest cuembed::cuembed)
cuembed_set_warnings(cuembed_test_main)

function(cuembed_add_suite name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE cuembed_test_main ${library})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/tests)
  cuembed_set_warnings(${name})
  set(arguments "")
  if(CUEMBED_REQUIRE_GPU)
    set(arguments --require-gpu)
  endif()
  gtest_discover_tests(${name} EXTRA_ARGS ${arguments} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60)
endfunction()

set(tests
  base/addresses_test.cpp
  base/arguments_test.cpp
  ops/backward_test.cpp
  tables/cached_table_test.cpp
  ops/determinism_test.cpp
  tables/dynamic_table_test.cpp
  base/enums_test.cpp
  base/errors_test.cpp
  base/formats_test.cpp
  ops/forward_test.cpp
  ops/gemv_test.cpp
  cuda/gpu_models_test.cpp
  ops/group_index_test.cpp
  tables/init_test.cpp
  ops/jagged_test.cpp
  cuda/machine_code_test.cpp
  ops/misaligned_test.cpp
  optim/optimizers_test.cpp
  optim/own_optimizer_test.cpp
  tables/quantized_test.cpp
  optim/rounding_test.cpp
  optim/rules_test.cpp
  cuda/scratch_test.cpp
  tables/set_errors_test.cpp
  tables/table_set_test.cpp
  ops/top_k_test.cpp
  ops/transpose_test.cpp
  base/vec_test.cpp
  ops/weights_grad_test.cpp)
if(CUEMBED_WITH_CUDA)
  list(APPEND tests cuda/graph_test.cpp tables/mixed_alignment_test.cpp)
endif()
# The tests' bodies do little work themselves, and optimizing them would double their compile time.
set_source_files_properties(${tests} support/device_set.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O0>)
# scripts/sanitize optimizes nothing else, and most of its tests' time would go to these.
set_source_files_properties(support/data.cpp support/memory.cpp support/model.cpp
  support/reference.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Sanitize>:-O1>)
cuembed_add_suite(cuembed_tests cuembed_precompiled ${tests}
  support/backend.cpp support/data.cpp support/device_set.cpp support/memory.cpp
  support/model.cpp support/reference.cpp)

# These include the headers as a user's program does, so they compile their own kernels.
if(CUEMBED_WITH_CUDA)
  cuembed_add_suite(pointer_api_tests cuembed::hdrs ops/pointer_api_test.cu)
  cuembed_add_suite(phases_tests cuembed::cuembed cuda/phases_test.cu)
  cuembed_add_suite(wide_warps_tests cuembed::cuembed cuda/wide_warps_test.cu)
endif()
