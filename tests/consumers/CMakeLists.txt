# Each test gets the library in one of the ways that users do, then builds and runs project/.
function(cuembed_add_consumer name way)
  add_test(NAME consumer.${name} COMMAND ${CMAKE_COMMAND}
    -DWAY=${way} -DSOURCE=${PROJECT_SOURCE_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${name}
    -DBUILD=${PROJECT_BINARY_DIR} -DPYTHON=${Python_EXECUTABLE}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/run.cmake
    -- -G${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    -DCMAKE_COMPILE_WARNING_AS_ERROR=${CMAKE_COMPILE_WARNING_AS_ERROR} ${ARGN})
endfunction()

# The tests of each header, below, try add_subdirectory.
foreach(way fetch_content cmake_install copy)
  cuembed_add_consumer(${way} ${way})
endforeach()
# scripts/test builds through pip, so the package is installed by the time that tests run.
if(SKBUILD)
  cuembed_add_consumer(pip_install pip_install)
endif()

# Both link the library that this build has compiled, whose flags may need a runtime of their own,
# as a sanitizer's do. The first installs it. The second compiles its own for the CPU, but only in
# part.
set(same_flags "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}")
cuembed_add_consumer(precompiled_install this_build -DPRECOMPILED=ON -DWITH_CUDA=${CUEMBED_WITH_CUDA}
  ${same_flags})
cuembed_add_consumer(precompiled_subdirectory add_subdirectory -DPRECOMPILED=ON -DWITH_CUDA=0
  -DWHOLE_LIBRARY=$<TARGET_FILE:cuembed_precompiled> ${same_flags})
# CTest starts the costliest tests first, so that no core is left waiting for them at the end.
set_tests_properties(consumer.precompiled_subdirectory PROPERTIES
  ENVIRONMENT CUEMBED_CUDA=OFF COST 1)
cuembed_add_consumer(precompiled_not_installed cmake_install -DPRECOMPILED=ON)
set_tests_properties(consumer.precompiled_not_installed PROPERTIES
  PASS_REGULAR_EXPRESSION "installed without -DCUEMBED_PRECOMPILED=ON")

cuembed_add_consumer(each_header_alone add_subdirectory -DEACH_HEADER=cpp)
if(CUEMBED_WITH_CUDA)
  set(cuda -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER} "-DCMAKE_CUDA_FLAGS=${CMAKE_CUDA_FLAGS}"
    -DCMAKE_CUDA_ARCHITECTURES=86)
  cuembed_add_consumer(each_header_alone_by_nvcc add_subdirectory -DEACH_HEADER=cu ${cuda})
  set_tests_properties(consumer.each_header_alone_by_nvcc PROPERTIES COST 2)
  cuembed_add_consumer(cuda_only_in_another_folder cmake_install -DCUDA_ELSEWHERE=ON ${cuda})
endif()
