find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)

# With nanobind's runtime in a module of its own, ours needs only the stable ABI of Python 3.10.
# By default it would optimize for size, which costs a small call a tenth of its time.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp)
file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
if(CUEMBED_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/gpu/no_gpu.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "/(gpu/gpu|gpu/pinning|xla/faults).cpp$")
endif()
target_sources(_core PRIVATE ${sources})
target_include_directories(_core PRIVATE .)
target_compile_options(_core PRIVATE
  $<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU,Clang,AppleClang>>:-O2>)
target_link_libraries(_core PRIVATE cuembed_precompiled ${CMAKE_DL_LIBS})
set_source_files_properties(runtime/runtime.cpp PROPERTIES
  COMPILE_DEFINITIONS CUEMBED_VERSION="${version}")
cuembed_set_warnings(_core)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION cuembed)
  return()
endif()

# Outside a wheel, <build>/python becomes an importable package that follows the sources.
set(package ${PROJECT_BINARY_DIR}/python/cuembed)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/cuembed/*)
list(FILTER entries EXCLUDE REGEX "__pycache__$")
foreach(entry IN LISTS entries ITEMS ${PROJECT_SOURCE_DIR}/include)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()
cuembed_add_vec_header(package_vec_header ${package}/share/cuembed/cuembed_vec.hpp)
add_dependencies(_core package_vec_header)
