add_subdirectory(cpp)
add_subdirectory(consumers)

add_test(NAME docs.cpp_snippets_come_from_the_examples
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/doc_snippets.cmake)
