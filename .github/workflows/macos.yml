# Builds and tests on Apple Silicon. .ci/run covers Linux.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make
      - run: make test-unit
      - run: make test-mlx
      - run: make test-e2e
      - name: The installed program finds MLX without the build folder
        run: |
          make install PREFIX="$RUNNER_TEMP/prefix"
          make clean
          "$RUNNER_TEMP/prefix/bin/qwarm" --version
