cmake_minimum_required(VERSION 3.25)
project(healthpill VERSION 0.1.0 LANGUAGES C CXX)

include(cmake/Compilers.cmake)
include(cmake/Unpack.cmake)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(service)

option(HEALTHPILL_PYTHON "Build the Python package, which needs nanobind" OFF)
if(HEALTHPILL_PYTHON)
  include(cmake/Python.cmake)
  add_subdirectory(python)
endif()

include(CTest)
if(BUILD_TESTING)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
