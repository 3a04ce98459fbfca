add_library(healthpill_access STATIC http_client.cc networks.cc peer.cc sockets.cc token.cc url.cc)
target_include_directories(healthpill_access PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(healthpill_access
  PUBLIC absl::statusor PRIVATE absl::strings fmt::fmt OpenSSL::SSL httplib PkgConfig::re2)
# Its <linux/tcp.h> clashes with <netinet/tcp.h>.
set_source_files_properties(sockets.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
