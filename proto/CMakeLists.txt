find_package(PkgConfig REQUIRED)
# Only protobuf's own package file knows that it needs abseil, and Debian 12 has none.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED GLOBAL)
endif()
find_program(grpc_plugin grpc_cpp_plugin REQUIRED)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET GLOBAL grpc++)

if(HEALTHPILL_SANITIZE)
  add_compile_options(-O0)
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# Compiles NAME.proto into `target`, with stubs for its services if GRPC is given.
function(add_proto target name)
  set(stem ${generated}/proto/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(flags --cpp_out ${generated})
  if(GRPC IN_LIST ARGN)
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND flags --grpc_out ${generated} --plugin=protoc-gen-grpc=${grpc_plugin})
  endif()
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} ${flags} proto/${name}.proto
    DEPENDS ${name}.proto)
  target_sources(${target} PRIVATE ${outputs})
endfunction()

add_library(healthpill_proto STATIC)
add_proto(healthpill_proto grpc/health GRPC)
add_proto(healthpill_proto healthpill/v1/collector GRPC)
add_proto(healthpill_proto tensorflow/debug_service)
add_proto(healthpill_proto tensorflow/event)
add_proto(healthpill_proto tensorflow/graph)
add_proto(healthpill_proto tensorflow/run_options)
target_include_directories(healthpill_proto SYSTEM PUBLIC ${generated})
target_compile_options(healthpill_proto PRIVATE -w)
target_link_libraries(healthpill_proto PUBLIC protobuf::libprotobuf PkgConfig::grpc)
