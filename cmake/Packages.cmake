# Reports all that the system lacks at once, with the line that installs it.

function(healthpill_report_missing missing packages)
  list(JOIN missing ", " missing)
  list(JOIN packages " " packages)
  # CMake does not wrap a line that is indented.
  message(FATAL_ERROR "healthpill cannot find ${missing}. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${packages}\n"
    "Elsewhere, install the equivalents, or add their prefix to CMAKE_PREFIX_PATH.")
endfunction()

# The arguments are names from the first column of packages.txt.
function(healthpill_require_packages)
  list(JOIN ARGN "|" parts)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/packages.txt rows REGEX "^(${parts}) ")
  set(missing "")
  set(packages "")
  foreach(row ${rows})
    separate_arguments(row UNIX_COMMAND ${row})
    list(POP_FRONT row part package proof)
    set(found found-NOTFOUND)
    if(proof MATCHES "\\.h(pp)?$")
      find_file(found ${proof} NO_CACHE)
    elseif(proof)
      find_program(found ${proof} NO_CACHE)
    endif()
    # A package without a proof may be missing too, and to ask for it again does no harm.
    if(NOT found)
      list(APPEND missing ${proof})
      list(APPEND packages ${package})
    endif()
  endforeach()
  if(missing)
    healthpill_report_missing("${missing}" "${packages}")
  endif()
endfunction()
