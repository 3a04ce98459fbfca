add_library(healthpill_wire STATIC grpc.cc)
target_link_libraries(healthpill_wire
  PUBLIC healthpill_model PRIVATE absl::synchronization PkgConfig::grpc spdlog::spdlog)
if(grpc_VERSION VERSION_GREATER_EQUAL 1.66)
  target_compile_definitions(healthpill_wire PRIVATE HEALTHPILL_GRPC_LOGS_TO_ABSEIL)
  target_link_libraries(healthpill_wire PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
