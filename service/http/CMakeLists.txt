add_library(healthpill_http STATIC debugger_routes.cc route.cc server.cc tensorboard_routes.cc value_routes.cc)
target_link_libraries(healthpill_http
  PUBLIC healthpill_analysis healthpill_debugger
  PRIVATE healthpill_tfdbg nlohmann_json::nlohmann_json PkgConfig::httplib)
