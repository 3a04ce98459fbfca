# Bytes to pills. This folder also builds alone: cmake -S kernels -B somewhere.
cmake_minimum_required(VERSION 3.25)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(healthpill_kernels LANGUAGES CXX)
  include(../cmake/Compilers.cmake)
endif()

find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(Threads REQUIRED)

add_library(healthpill_kernels STATIC
  cpu/keep_denormals.cc cpu/parallel.cc cpu/reduce.cc
  dtype.cc engine.cc known_answers.cc pill.cc pipeline.cc reference.cc samples.cc strided.cc)
add_library(healthpill::kernels ALIAS healthpill_kernels)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)
target_include_directories(healthpill_kernels PUBLIC ${root})
target_link_libraries(healthpill_kernels
  PUBLIC absl::function_ref absl::inlined_vector absl::status absl::statusor
  PRIVATE absl::str_format absl::strings hwy::hwy Threads::Threads)

if(HEALTHPILL_WITH_CUDA)
  target_sources(healthpill_kernels PRIVATE cuda/card.cc cuda/in_place.cc cuda/launch.cu cuda/runtime.cc)
  # Static, so that one binary runs with or without a driver.
  target_link_libraries(healthpill_kernels PUBLIC CUDA::cudart_static)
else()
  target_sources(healthpill_kernels PRIVATE no_card.cc)
endif()
