# Apart from the rest, so that the diagnosis's tests need no gRPC.
add_library(healthpill_monitor STATIC monitor.cc)
target_link_libraries(healthpill_monitor PUBLIC healthpill_diagnosis PRIVATE spdlog::spdlog)

add_library(healthpill_server STATIC
  address.cc files.cc grpc_ports.cc metrics.cc service.cc site.cc thinner.cc)
target_link_libraries(healthpill_server
  PUBLIC healthpill_files healthpill_http healthpill_monitor healthpill_native healthpill_tfdbg healthpill_web
  PRIVATE ${grpc_reflection} PkgConfig::grpc PkgConfig::re2 spdlog::spdlog)
