add_library(healthpill_files STATIC
  catalog.cc contents.cc decoder.cc folder.cc frames.cc importer.cc logdir.cc reader.cc step_list.cc)
target_link_libraries(healthpill_files
  PUBLIC healthpill_diagnosis healthpill_native PRIVATE healthpill_proto ZLIB::ZLIB)
