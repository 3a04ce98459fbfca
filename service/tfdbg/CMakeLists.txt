add_library(healthpill_tfdbg STATIC
  client.cc data_type.cc event.cc graph.cc messages.cc metadata.cc roles.cc roster.cc server.cc sources.cc
  stream.cc tensor.cc trainer.cc)
target_link_libraries(healthpill_tfdbg
  PUBLIC healthpill_store
  PRIVATE absl::synchronization ${grpc_reflection} healthpill_proto nlohmann_json::nlohmann_json PkgConfig::grpc PkgConfig::re2 spdlog::spdlog)
