find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# A GoogleTest program. `ctest -L` selects its tests by LABEL.
function(healthpill_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" LABEL LIBRARIES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0)  # Tests take far longer to optimize than to run.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX ${name}.
    PROPERTIES LABELS ${arg_LABEL} TIMEOUT 600)
endfunction()

if(HEALTHPILL_WITH_CUDA)
  add_subdirectory(emulator)
endif()
add_subdirectory(kernels)
add_subdirectory(service)
if(HEALTHPILL_PYTHON AND HEALTHPILL_WITH_CUDA)
  add_subdirectory(python)
endif()

# fuzz/run.sh builds these itself, with clang. This puts them in clang-tidy's list.
find_package(nlohmann_json REQUIRED)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL
  fuzz/file_targets.cc fuzz/main.cc fuzz/rank_file_target.cc fuzz/text_targets.cc fuzz/wire_targets.cc)
target_link_libraries(fuzz_targets
  PRIVATE healthpill_proto healthpill_tfdbg nlohmann_json::nlohmann_json)

# What the sanitizers run. TSan sees false races in gRPC, which is not instrumented.
add_custom_target(socket_free_tests)
add_dependencies(socket_free_tests diagnosis_test kernels_test service_test)
add_custom_target(sanitized_tests)
add_dependencies(sanitized_tests socket_free_tests cli_test)
if(HEALTHPILL_WITH_CUDA)
  add_dependencies(socket_free_tests emulated_gpu_test emulator_test)
  add_dependencies(sanitized_tests emulated_serve_test)
endif()
