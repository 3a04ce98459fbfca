add_library(healthpill_debugger STATIC condition.cc debugger.cc slice.cc value.cc value_formats.cc values.cc)
target_link_libraries(healthpill_debugger PUBLIC healthpill_store PRIVATE PkgConfig::re2 spdlog::spdlog)
