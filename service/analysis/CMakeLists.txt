add_library(healthpill_analysis STATIC
  detector.cc diagnosis.cc json.cc monitor.cc origin.cc peers.cc ranks.cc spare_steps.cc snapshot.cc tensor.cc trace.cc trends.cc
  unfinished.cc warnings.cc why.cc window.cc)
target_link_libraries(healthpill_analysis PUBLIC healthpill_store PRIVATE nlohmann_json::nlohmann_json PkgConfig::re2 spdlog::spdlog)
