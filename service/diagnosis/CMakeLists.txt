add_library(healthpill_diagnosis STATIC)
# Each folder is a translation unit of its own, so that an edit rebuilds only that.
foreach(folder . compare divergence report rules trace)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  string(MAKE_C_IDENTIFIER ${folder} group)
  target_sources(healthpill_diagnosis PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(healthpill_diagnosis PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(healthpill_diagnosis
  PUBLIC healthpill_rules healthpill_store healthpill_text PRIVATE nlohmann_json::nlohmann_json)
