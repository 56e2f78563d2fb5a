# MLX changes its C++ interface even between patch releases, so every build takes the one version
# that the tests pin.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../tests/requirements.txt pin REGEX "^mlx\\[")
string(REGEX REPLACE ".*==" "" QWARM_MLX_VERSION "${pin}")
