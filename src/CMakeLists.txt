# The operations, compiled once for the Python module, the tests and the benchmarks. Each back end
# and element type has a file of its own, so that they compile in parallel.
add_library(cuembed_precompiled STATIC)
if(CUEMBED_WITH_CUDA)
  target_sources(cuembed_precompiled PRIVATE
    cuda/quantized.cu cuda/float32.cu cuda/float16.cu cuda/bfloat16.cu cuda/float64.cu
    cuda/drivers.cu cuda/group_add.cu cuda/gemv.cu cuda/copies.cu)
  target_include_directories(cuembed_precompiled SYSTEM PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}>")
  target_compile_options(cuembed_precompiled PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;--threads=0>")
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," architectures)
else()
  set(architectures "")
endif()
target_sources(cuembed_precompiled PRIVATE
  cpu/float32.cpp cpu/float16.cpp cpu/bfloat16.cpp cpu/float64.cpp cpu/drivers.cpp
  cpu/group_add.cpp cpu/gemv.cpp cpu/copies.cpp cpu/quantized.cpp)

target_link_libraries(cuembed_precompiled PUBLIC cuembed::cuembed)
target_compile_definitions(cuembed_precompiled PUBLIC
  CUEMBED_PRECOMPILED
  CUEMBED_WITH_CUDA=${CUEMBED_WITH_CUDA}
  # Not for nvcc, which cuts a definition at its commas.
  "$<$<COMPILE_LANGUAGE:CXX>:CUEMBED_CUDA_ARCHITECTURES=\"${architectures}\">")
set_target_properties(cuembed_precompiled PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden
  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
cuembed_set_warnings(cuembed_precompiled)
