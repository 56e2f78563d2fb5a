# Run by scripts/package.
include(cmake/mlx_version.cmake)
configure_file(packaging/qwarm.rb.in build/qwarm.rb @ONLY)
