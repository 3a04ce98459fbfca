# The client package. In a build folder, it can be imported from python/.
set(package ${CMAKE_CURRENT_BINARY_DIR}/healthpill)

# It has the kernels, the rules for the loss and no more: a second protobuf would clash with TensorFlow's.
# From Python 3.12 on, it has the stable ABI.
set(sources lazy_pill.cc module.cc read.cc record.cc termination.cc triage.cc wire.cc)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/extension/)
file(GLOB loss_rules ${PROJECT_SOURCE_DIR}/service/model/loss/*.cc)
list(APPEND sources ${loss_rules})
set(HEALTHPILL_EXTENSION_SOURCES ${sources} PARENT_SCOPE)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources}
  extension/$<IF:$<BOOL:${HEALTHPILL_WITH_CUDA}>,gpu.cc,no_gpu.cc>)
target_link_libraries(_native PRIVATE healthpill::kernels rt)
# Each framework has a CUDA runtime of its own, which ours must not replace.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

# Code that a new protoc generates would need an equally new protobuf in the trainer.
set(messages ${package}/collector.descriptor)
add_custom_command(OUTPUT ${messages}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --descriptor_set_out ${messages}
    healthpill/v1/collector.proto
  DEPENDS ${PROJECT_SOURCE_DIR}/proto/healthpill/v1/collector.proto)
add_custom_target(python_package ALL DEPENDS _native ${messages})

file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS healthpill/*)
foreach(module ${modules})
  cmake_path(GET module FILENAME name)
  file(REMOVE_RECURSE ${package}/${name})
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()

# The package runs the program to diagnose its own failure.
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)

if(SKBUILD)
  install(TARGETS _native DESTINATION healthpill COMPONENT wheel)
  install(FILES ${messages} DESTINATION healthpill COMPONENT wheel)
  install(TARGETS healthpill DESTINATION healthpill/bin COMPONENT wheel)
  install(PROGRAMS ${PROJECT_SOURCE_DIR}/cmake/launcher.py RENAME healthpill
    DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
endif()
