# Enables the CUDA language as CUEMBED_CUDA asks, and sets CUEMBED_WITH_CUDA to 1 or 0.

# Sets `result` to the folder of the toolkit that pip installed, if there is one.
function(cuembed_find_pip_toolkit result)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13 as p; print(*p.__path__, sep=';', end='')"
    OUTPUT_VARIABLE folders ERROR_QUIET)
  foreach(folder IN LISTS folders)
    if(EXISTS "${folder}/bin/nvcc")
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Sets CMAKE_CUDA_COMPILER, if there is an nvcc. build_backend.py looks in the same places.
function(cuembed_find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    return()
  endif()
  set(roots $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
  list(GET roots 0 root)
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH ${root}/bin)
  if(NOT nvcc)
    cuembed_find_pip_toolkit(toolkit)
    if(NOT toolkit)
      return()
    endif()
    set(nvcc "${toolkit}/bin/nvcc")
  endif()
  # pip's toolkit keeps its libraries in lib, where its own nvcc does not look.
  cmake_path(SET libraries NORMALIZE "${nvcc}/../../lib")
  if(EXISTS "${libraries}/libcudadevrt.a")
    set(CMAKE_CUDA_FLAGS_INIT "-L\"${libraries}\"" PARENT_SCOPE)
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler" FORCE)
endfunction()

# Sets `result` to what nvcc says if it cannot compile here, and otherwise to nothing. CMake's own
# test of a compiler would end the run.
function(cuembed_try_nvcc result)
  set(flags "$ENV{CUDAFLAGS}")
  if(DEFINED CMAKE_CUDA_FLAGS)
    set(flags "${CMAKE_CUDA_FLAGS}")
  endif()
  separate_arguments(flags NATIVE_COMMAND "${flags}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags "-ccbin=$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  execute_process(
    COMMAND "${CMAKE_CUDA_COMPILER}" -std=c++17 ${flags}
      -c "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nvcc_probe.cu" -o "${PROJECT_BINARY_DIR}/nvcc_probe.o"
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(${result} "" PARENT_SCOPE)
  if(NOT status EQUAL 0)
    string(SUBSTRING "${output}" 0 1000 output)
    set(${result} "${CMAKE_CUDA_COMPILER} cannot compile here (${status}):\n${output}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the architectures of this machine's GPUs, such as 90.
function(cuembed_list_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    RESULT_VARIABLE status OUTPUT_VARIABLE listed ERROR_QUIET)
  set(present "")
  # Its complaints go to the same output, and may name a version.
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${listed}")
  endif()
  string(REPLACE "." "" present "${present}")
  set(${result} "${present}" PARENT_SCOPE)
endfunction()

# Those `present` that nvcc knows, or else one target whose PTX runs on all we support.
function(cuembed_default_architectures result present)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code
    OUTPUT_VARIABLE known ERROR_QUIET)
  set(chosen "")
  foreach(architecture IN LISTS present)
    if(architecture GREATER_EQUAL 80 AND known MATCHES "sm_${architecture}\n")
      list(APPEND chosen ${architecture})
    else()
      list(APPEND chosen 80)
    endif()
  endforeach()
  if(NOT chosen)
    message(STATUS "cuembed: no GPU was found, so the build is for Ampere. For a GPU from Hopper "
      "on, set CUDAARCHS, or its driver will compile the kernels when they are first used.")
    set(chosen 80)
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

set(CUEMBED_WITH_CUDA 0)
string(TOUPPER "${CUEMBED_CUDA}" CUEMBED_CUDA)
if(NOT CUEMBED_CUDA MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "CUEMBED_CUDA is '${CUEMBED_CUDA}', expected AUTO, ON or OFF")
endif()
if(NOT CUEMBED_CUDA)
  message(STATUS "cuembed: CPU back end only, since CUEMBED_CUDA is OFF")
  return()
endif()

cuembed_find_nvcc()
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT CUEMBED_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CUEMBED_CUDA is ON, but no nvcc was found. Set CUDACXX to its path.")
  endif()
  message(STATUS "cuembed: CPU back end only, since no nvcc was found")
  return()
endif()

set(is_targeted OFF)
if(DEFINED CMAKE_CUDA_ARCHITECTURES OR NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(is_targeted ON)
endif()
cuembed_list_gpus(gpus)
cuembed_try_nvcc(complaint)
if(complaint)
  string(APPEND complaint "\ncuembed needs nvcc 12.0 or newer: from glibc 2.42 on 13.2, and for "
    "GCC 16 13.4. Set CUDACXX to such an nvcc, or CUDAHOSTCXX to a compiler that this one takes.")
  # So that the next run looks for nvcc again.
  unset(CMAKE_CUDA_COMPILER CACHE)
  # Whoever has a GPU, or names one, would be surprised by a build that cannot use it.
  if(gpus OR is_targeted OR NOT CUEMBED_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${complaint} CUEMBED_CUDA=OFF gives a CPU-only build.")
  endif()
  message(WARNING "cuembed: CPU back end only, since there is no GPU and ${complaint}")
  return()
endif()

if(NOT is_targeted)
  cuembed_default_architectures(architectures "${gpus}")
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The CUDA architectures")
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CUEMBED_WITH_CUDA 1)
message(STATUS "cuembed: CUDA back end for ${CMAKE_CUDA_ARCHITECTURES}, by ${CMAKE_CUDA_COMPILER}")
