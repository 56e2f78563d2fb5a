# Run by scripts/package.
configure_file(packaging/qwarm.rb.in build/qwarm.rb @ONLY)
