# What find_package(cuembed) reads. cuembed::precompiled is defined whenever it can be linked, and
# `COMPONENTS precompiled` makes its absence an error that says why.
include("${CMAKE_CURRENT_LIST_DIR}/cuembedTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cuembedCudaRuntime.cmake" OPTIONAL
  RESULT_VARIABLE cuembed_needs_cuda)

set(cuembed_precompiled_FOUND FALSE)
if(NOT EXISTS "${CMAKE_CURRENT_LIST_DIR}/cuembedPrecompiled.cmake")
  set(cuembed_precompiled_PROBLEM "cuembed was installed without -DCUEMBED_PRECOMPILED=ON")
elseif(cuembed_needs_cuda AND NOT TARGET cuembed::cuda_runtime)
  set(cuembed_precompiled_PROBLEM
    "libcudart_static.a or cuda_runtime_api.h was not found: set CUDA_HOME")
else()
  include("${CMAKE_CURRENT_LIST_DIR}/cuembedPrecompiled.cmake")
  set(cuembed_precompiled_FOUND TRUE)
endif()

if(cuembed_FIND_REQUIRED_precompiled AND NOT cuembed_precompiled_FOUND)
  set(cuembed_FOUND FALSE)
  set(cuembed_NOT_FOUND_MESSAGE "${cuembed_precompiled_PROBLEM}")
endif()
