add_library(healthpill_store STATIC dataflow.cc inserter.cc json.cc name_pattern.cc reader.cc record.cc schema.cc sqlite.cc writer.cc)
target_link_libraries(healthpill_store
  PUBLIC absl::flat_hash_map healthpill::kernels
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::re2 spdlog::spdlog SQLite::SQLite3)
