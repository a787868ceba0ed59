# <cuembed/vec.hpp> as one file to copy.

# Sets `result` to the command that writes it to `output`.
function(cuembed_join_vec_command result output)
  set(${result} ${CMAKE_COMMAND} -DINCLUDE=${PROJECT_SOURCE_DIR}/include -DHEADER=cuembed/vec.hpp
    -DOUTPUT=${output} -P ${PROJECT_SOURCE_DIR}/cmake/join_headers.cmake PARENT_SCOPE)
endfunction()

function(cuembed_add_vec_header target output)
  file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/cuembed/detail/vec/*.hpp)
  cuembed_join_vec_command(join ${output})
  add_custom_command(OUTPUT ${output} COMMAND ${join} VERBATIM DEPENDS ${parts}
    ${PROJECT_SOURCE_DIR}/include/cuembed/vec.hpp ${PROJECT_SOURCE_DIR}/cmake/join_headers.cmake)
  add_custom_target(${target} ALL DEPENDS ${output})
endfunction()
