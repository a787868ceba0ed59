# Installs the headers and the package config: under the prefix, or inside the Python package.
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/vec_header.cmake)

set(root "")
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  set(root cuembed/)
endif()
set(config_dir ${root}share/cmake/cuembed)

file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
write_basic_package_version_file(${PROJECT_BINARY_DIR}/cuembedConfigVersion.cmake
  VERSION ${version} COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION ${root}include)
install(TARGETS cuembed cuembed_hdrs EXPORT cuembed INCLUDES DESTINATION ${root}include)
install(EXPORT cuembed NAMESPACE cuembed:: FILE cuembedTargets.cmake DESTINATION ${config_dir})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/cuembedConfig.cmake
  ${PROJECT_BINARY_DIR}/cuembedConfigVersion.cmake DESTINATION ${config_dir})

# Joined while installing, since installing the headers needs no build.
cuembed_join_vec_command(join ${PROJECT_BINARY_DIR}/cuembed_vec.hpp)
list(JOIN join "]] [[" join)
install(CODE "execute_process(COMMAND [[${join}]] COMMAND_ERROR_IS_FATAL ANY)")
install(FILES ${PROJECT_BINARY_DIR}/cuembed_vec.hpp DESTINATION ${root}share/cuembed)
