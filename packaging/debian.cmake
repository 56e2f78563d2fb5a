# CPack runs this on the staged files. It gives a .deb what Debian's policy asks for.
if(NOT CPACK_GENERATOR STREQUAL DEB)
  return()
endif()

set(share ${CPACK_TEMPORARY_DIRECTORY}/usr/share)
file(RENAME ${share}/doc/qwarm/LICENSE ${share}/doc/qwarm/copyright)
string(TIMESTAMP date "%a, %d %b %Y %H:%M:%S +0000" UTC)
file(WRITE ${share}/doc/qwarm/changelog
  "qwarm (${CPACK_PACKAGE_VERSION}) unstable; urgency=medium\n\n"
  "  * Built with `make package`.\n\n"
  " -- ${CPACK_DEBIAN_PACKAGE_MAINTAINER}  ${date}\n")
file(CHMOD ${share}/doc/qwarm/changelog PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
execute_process(COMMAND gzip -9n ${share}/doc/qwarm/changelog ${share}/man/man1/qwarm.1
  COMMAND_ERROR_IS_FATAL ANY)
