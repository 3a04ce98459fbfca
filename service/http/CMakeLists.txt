add_library(healthpill_http STATIC server.cc)
target_include_directories(healthpill_http PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(healthpill_http PUBLIC absl::statusor PRIVATE absl::strings PkgConfig::httplib PkgConfig::re2)
