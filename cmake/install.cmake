# `cmake --install`. Nothing installed names the prefix, so the tree may be moved.
include(GNUInstallDirs)
set_target_properties(stillframe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# The modules lie beside the library. The command holds its own copy of that, so it is told where.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(TARGET cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS stillframe cli ${modules} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES include/stillframe.h TYPE INCLUDE)
# `stillframe run` looks for the standby's code from where it lies itself.
install(DIRECTORY python/stillframe/_standby DESTINATION ${CMAKE_INSTALL_BINDIR}/../share/stillframe
        FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/stillframe.pc.in stillframe.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/stillframe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SF_SANITIZE OR (CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR))
  message(STATUS "Building no man page and no completion, which need the command to run here")
  return()
endif()

macro(generate kind file destination)
  add_custom_command(OUTPUT ${file} COMMAND cli --generate ${kind} > ${file} DEPENDS cli)
  install(FILES ${PROJECT_BINARY_DIR}/${file} DESTINATION ${destination} ${ARGN})
  list(APPEND generated ${file})
endmacro()
generate(man stillframe.1 ${CMAKE_INSTALL_MANDIR}/man1)
generate(bash stillframe.bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME stillframe)
generate(zsh _stillframe ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
generate(fish stillframe.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
add_custom_target(manuals ALL DEPENDS ${generated})
