add_library(healthpill_native STATIC collector.cc register.cc stream.cc tensor.cc)
target_link_libraries(healthpill_native PUBLIC healthpill_store PRIVATE healthpill_proto spdlog::spdlog)
