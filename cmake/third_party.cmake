# The libraries of the tests and benchmarks: the installed ones, or else downloaded and built.
include(FetchContent)

function(cuembed_download name repository tag package)
  message(STATUS "cuembed: ${name} is not installed (Debian and Ubuntu: ${package}), "
    "so it is downloaded. -DBUILD_TESTS=OFF -DBUILD_BENCHMARKS=OFF needs neither.")
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
  FetchContent_MakeAvailable(${name})
endfunction()

# Defines GTest::gtest.
function(cuembed_find_googletest)
  find_package(GTest 1.11 CONFIG QUIET)
  if(NOT GTest_FOUND)
    set(BUILD_GMOCK OFF)
    set(INSTALL_GTEST OFF)
    cuembed_download(googletest https://github.com/google/googletest v1.17.0 libgtest-dev)
  endif()
endfunction()

# Defines gflags::gflags.
function(cuembed_find_gflags)
  set(GFLAGS_USE_TARGET_NAMESPACE ON)
  # Static, so that a benchmark can be copied to another machine.
  set(GFLAGS_SHARED OFF)
  find_package(gflags CONFIG QUIET)
  if(NOT gflags_FOUND)
    cuembed_download(gflags https://github.com/gflags/gflags v2.3.0 libgflags-dev)
  endif()
endfunction()
