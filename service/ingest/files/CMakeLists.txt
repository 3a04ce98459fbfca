add_library(healthpill_files STATIC folder.cc frames.cc index.cc index_folder.cc replayer.cc)
target_link_libraries(healthpill_files
  PUBLIC healthpill_diagnosis healthpill_native
  PRIVATE healthpill_proto nlohmann_json::nlohmann_json spdlog::spdlog ZLIB::ZLIB)
