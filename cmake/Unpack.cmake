find_program(XZ xz REQUIRED)

# Adds a rule that decompresses `archive` to `output`.
function(healthpill_unpack archive output)
  add_custom_command(OUTPUT ${output}
    COMMAND ${XZ} --decompress --stdout < ${archive} > ${output}
    DEPENDS ${archive})
endfunction()
