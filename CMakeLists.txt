cmake_minimum_required(VERSION 3.25)
include(cmake/Version.cmake)
# The compilers come after the packages, so that a bare machine hears of all that it lacks.
project(healthpill VERSION ${HEALTHPILL_VERSION} LANGUAGES NONE)

option(HEALTHPILL_PYTHON "Build the Python package, which needs nanobind" OFF)
include(CTest)

include(cmake/Packages.cmake)
set(parts kernels service)
if(HEALTHPILL_PYTHON)
  list(APPEND parts python)
endif()
if(BUILD_TESTING)
  list(APPEND parts tests)
endif()
healthpill_require_packages(${parts})

enable_language(C CXX)
include(GNUInstallDirs)
include(cmake/Compilers.cmake)
include(cmake/Unpack.cmake)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(service)
install(TARGETS healthpill COMPONENT program)
include(cmake/Deb.cmake)

if(HEALTHPILL_PYTHON)
  include(cmake/Python.cmake)
  add_subdirectory(python)
endif()

if(BUILD_TESTING)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
