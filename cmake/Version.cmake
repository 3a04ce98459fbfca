# Sets HEALTHPILL_VERSION to the version in pyproject.toml.
set(pyproject ${CMAKE_CURRENT_LIST_DIR}/../pyproject.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pyproject})
file(STRINGS ${pyproject} version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" HEALTHPILL_VERSION "${version_line}")
