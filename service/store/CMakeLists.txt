add_library(healthpill_store STATIC
  columns.cc logdir.cc reader.cc store.cc writer.cc
  clickhouse/address.cc clickhouse/client.cc clickhouse/forwarder.cc clickhouse/outbox.cc
  clickhouse/packer.cc clickhouse/reader.cc clickhouse/schema.cc
  sqlite/database.cc sqlite/eraser.cc sqlite/inserter.cc sqlite/reader.cc sqlite/schema.cc)
target_link_libraries(healthpill_store
  PUBLIC absl::cleanup absl::flat_hash_map healthpill_model
  PRIVATE healthpill_access nlohmann_json::nlohmann_json OpenSSL::SSL httplib
    PkgConfig::re2 spdlog::spdlog SQLite::SQLite3)
