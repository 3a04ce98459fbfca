add_library(healthpill_store STATIC
  census.cc columns.cc dataflow.cc json.cc logdir.cc name_pattern.cc peaks.cc reader.cc record.cc step_counts.cc
  store.cc writer.cc
  clickhouse/address.cc clickhouse/client.cc clickhouse/collector.cc clickhouse/outbox.cc
  clickhouse/packer.cc clickhouse/reader.cc clickhouse/schema.cc
  sqlite/database.cc sqlite/eraser.cc sqlite/inserter.cc sqlite/reader.cc sqlite/schema.cc)
target_link_libraries(healthpill_store
  PUBLIC absl::cleanup absl::flat_hash_map absl::flat_hash_set healthpill::kernels
  PRIVATE healthpill_access nlohmann_json::nlohmann_json OpenSSL::SSL PkgConfig::httplib
    PkgConfig::re2 spdlog::spdlog SQLite::SQLite3)
