add_library(healthpill_http STATIC
  debugger_routes.cc guard.cc header_limit.cc route.cc router.cc server.cc tensorboard_routes.cc
  value_routes.cc)
target_link_libraries(healthpill_http
  PUBLIC healthpill_access healthpill_diagnosis healthpill_debugger
  PRIVATE healthpill_tfdbg nlohmann_json::nlohmann_json OpenSSL::SSL httplib PkgConfig::re2)
