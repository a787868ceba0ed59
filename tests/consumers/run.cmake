# Makes the library in SOURCE available by WAY, then builds and runs project/ in the folder WORK.
# BUILD is the tests' own build folder. The arguments after "--" go to that project's
# configuration.
cmake_minimum_required(VERSION 3.22)

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
set(library ${WORK}/library)
if(WAY STREQUAL "add_subdirectory")
  set(library ${SOURCE})
elseif(WAY STREQUAL "copy")
  file(COPY ${SOURCE}/include DESTINATION ${library})
elseif(WAY STREQUAL "fetch_content")
  # A repository of its own, since SOURCE may be an sdist or have changes that are not committed.
  file(COPY ${SOURCE}/CMakeLists.txt ${SOURCE}/include DESTINATION ${library})
  set(git ${CMAKE_COMMAND} -E env --unset=GIT_DIR --unset=GIT_INDEX_FILE --unset=GIT_WORK_TREE
    git -C ${library} -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false)
  run(${git} init --quiet)
  run(${git} add .)
  run(${git} commit --quiet --message "The library")
elseif(WAY STREQUAL "cmake_install")
  run(${CMAKE_COMMAND} -S ${SOURCE} -B ${WORK}/headers -DBUILD_TESTS=OFF -DBUILD_BENCHMARKS=OFF)
  run(${CMAKE_COMMAND} --install ${WORK}/headers --prefix ${WORK}/prefix)
  # An installation may be moved.
  file(RENAME ${WORK}/prefix ${library})
  if(NOT EXISTS ${library}/share/cuembed/cuembed_vec.hpp)
    message(FATAL_ERROR "The installation lacks share/cuembed/cuembed_vec.hpp")
  endif()
elseif(WAY STREQUAL "this_build")
  run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/prefix)
  run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/prefix --component precompiled)
  file(RENAME ${WORK}/prefix ${library})
elseif(WAY STREQUAL "pip_install")
  execute_process(COMMAND ${PYTHON} -m cuembed --cmake-dir
    OUTPUT_VARIABLE library OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

math(EXPR last "${CMAKE_ARGC} - 1")
foreach(i RANGE ${last})
  if(DEFINED options OR CMAKE_ARGV${i} STREQUAL "--")
    list(APPEND options "${CMAKE_ARGV${i}}")
  endif()
endforeach()
list(POP_FRONT options)

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/project -B ${WORK}/build
  -DWAY=${WAY} -DLIBRARY=${library} ${options})
run(${CMAKE_COMMAND} --build ${WORK}/build)
run(${WORK}/build/consumer)
