# Lets cpack make a Debian package of the program.
set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} healthpill program /)
set(CPACK_PACKAGE_CONTACT "The healthpill authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Debug server for model training")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "It stores a summary of each tensor of a run, and names where the run went NaN.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
