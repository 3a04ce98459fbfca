find_package(Protobuf REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_library(healthpill_proto STATIC)
foreach(name tensorflow/debug_service tensorflow/event tensorflow/graph)
  set(outputs ${generated}/proto/${name}.pb.cc ${generated}/proto/${name}.pb.h)
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated} proto/${name}.proto
    DEPENDS ${name}.proto)
  target_sources(healthpill_proto PRIVATE ${outputs})
endforeach()
target_include_directories(healthpill_proto SYSTEM PUBLIC ${generated})
target_compile_options(healthpill_proto PRIVATE -w)
target_link_libraries(healthpill_proto PUBLIC protobuf::libprotobuf-lite)
