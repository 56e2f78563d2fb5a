# What `make install` installs, and the packages of `make package`.
add_custom_command(TARGET qwarm POST_BUILD BYPRODUCTS qwarm.1
  COMMAND qwarm --man > qwarm.1)

install(TARGETS qwarm)
install(FILES ${CMAKE_BINARY_DIR}/qwarm.1 DESTINATION share/man/man1)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/qwarm)
install(DIRECTORY docs DESTINATION share/doc/qwarm)
install(FILES packaging/completion/qwarm.bash DESTINATION share/bash-completion/completions
  RENAME qwarm)
install(FILES packaging/completion/qwarm.fish DESTINATION share/fish/vendor_completions.d)
# Debian's zsh looks for a package's functions in a folder of their own.
install(CODE "
  set(folder share/zsh/site-functions)
  if(CMAKE_INSTALL_PREFIX MATCHES \"(^|/DEB/.*)/usr$\" AND EXISTS /etc/debian_version)
    set(folder share/zsh/vendor-completions)
  endif()
  file(INSTALL \"${PROJECT_SOURCE_DIR}/packaging/completion/_qwarm\"
    DESTINATION \"\${CMAKE_INSTALL_PREFIX}/\${folder}\")")
install(FILES packaging/haproxy.cfg DESTINATION share/qwarm)
if(APPLE)
  install(FILES packaging/qwarm.plist DESTINATION share/qwarm)
else()
  install(FILES packaging/qwarm.service DESTINATION lib/systemd/system)
endif()

set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "server for Qwen3.5 models that resumes conversations from disk")
set(CPACK_PACKAGE_CONTACT "The qwarm authors")
set(CPACK_PACKAGE_FILE_NAME qwarm-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
string(TOLOWER ${CPACK_PACKAGE_FILE_NAME} CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "It answers the OpenAI and Anthropic APIs for coding agents, and checkpoints\ntheir conversations across turns, interrupts and restarts.")
include(CPack)
