name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      # .ci/run wants Debian and root. A fixed Rust keeps new lints from failing old code.
      image: rust:1.95-bookworm
      # The tests across hosts make namespaces, and those of clean-up need orphans to be reaped.
      options: --privileged --init
    env:
      # On the same mount as .venv, so that torch's gigabytes are linked rather than copied.
      UV_CACHE_DIR: .venv/cache
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Python and the linters
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends python3-dev python3-venv
          rustup component add clippy rustfmt
      - name: Lint and test
        run: .ci/run
      - name: Build and check the wheels
        run: |
          rustup target add aarch64-unknown-linux-gnu
          make wheel ARCH=x86_64
          make wheel ARCH=aarch64
      - uses: actions/upload-artifact@v6
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error
