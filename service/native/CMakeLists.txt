add_library(healthpill_native STATIC register.cc services.cc stream.cc tensor.cc)
target_link_libraries(healthpill_native PUBLIC healthpill_access healthpill_debugger PRIVATE healthpill_proto spdlog::spdlog)
