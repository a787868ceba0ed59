# The operations, compiled once for the Python module, the tests and the benchmarks. Each back end
# and element type has a file of its own, so that they compile in parallel.
add_library(cuembed_precompiled STATIC)
target_include_directories(cuembed_precompiled PRIVATE .)

# Compiles `operations`.inc for `device` and `element`, as `file` in the build directory.
function(cuembed_instantiate file device operations element)
  configure_file(instantiate.cpp.in ${file} @ONLY)
  target_sources(cuembed_precompiled PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${file})
endfunction()

function(cuembed_add_back_end device suffix)
  string(TOLOWER ${device} folder)
  foreach(element float cuembed::float16 cuembed::bfloat16 double)
    string(REPLACE "cuembed::" "" name ${element})
    cuembed_instantiate(${folder}/${name}.${suffix} ${device} element_operations ${element})
  endforeach()
  foreach(operations quantized drivers dynamic group_add gemv top_k copies)
    cuembed_instantiate(${folder}/${operations}.${suffix} ${device} ${operations} void)
  endforeach()
endfunction()

if(CUEMBED_WITH_CUDA)
  cuembed_add_back_end(Cuda cu)
  target_include_directories(cuembed_precompiled SYSTEM PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}>")
  target_compile_options(cuembed_precompiled PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;--threads=0>")
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," architectures)
else()
  set(architectures "")
endif()
cuembed_add_back_end(Cpu cpp)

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
