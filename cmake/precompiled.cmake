# Builds src/ as cuembed::precompiled, and installs it if install.cmake has been included.
enable_language(CXX)
include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/warnings.cmake)
add_subdirectory(src)
add_library(cuembed::precompiled ALIAS cuembed_precompiled)
set_target_properties(cuembed_precompiled PROPERTIES EXPORT_NAME precompiled)

# CMake links the CUDA runtime only where the CUDA language is enabled, which it need not be in
# another project.
set(runtime_file "")
if(CUEMBED_WITH_CUDA)
  set(runtime_file ${PROJECT_BINARY_DIR}/cuembedCudaRuntime.cmake)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/cuembedCudaRuntime.cmake.in ${runtime_file} @ONLY)
  if(PROJECT_IS_TOP_LEVEL)
    target_link_libraries(cuembed_precompiled INTERFACE $<INSTALL_INTERFACE:cuembed::cuda_runtime>)
  else()
    include(${runtime_file})
    target_link_libraries(cuembed_precompiled INTERFACE cuembed::cuda_runtime)
  endif()
endif()

if(NOT (PROJECT_IS_TOP_LEVEL OR CUEMBED_INSTALL))
  return()
endif()
# The Python module and the tests build the library too. It is then installed only by name, with
# `cmake --install --component precompiled`.
set(component COMPONENT precompiled)
if(NOT CUEMBED_PRECOMPILED)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
install(TARGETS cuembed_precompiled EXPORT cuembed_precompiled
  ARCHIVE DESTINATION ${root}lib ${component})
install(EXPORT cuembed_precompiled NAMESPACE cuembed:: FILE cuembedPrecompiled.cmake
  DESTINATION ${config_dir} ${component})
install(FILES ${runtime_file} DESTINATION ${config_dir} ${component})
