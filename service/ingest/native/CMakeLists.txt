add_library(healthpill_native STATIC batch.cc services.cc stream.cc tensor.cc trainer_registry.cc translator.cc)
target_link_libraries(healthpill_native
  PUBLIC healthpill_access healthpill_debugger healthpill_rules PRIVATE healthpill_proto healthpill_wire spdlog::spdlog)
