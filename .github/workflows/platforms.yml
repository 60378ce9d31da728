name: platforms

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The container's older C library lets the archives run on older distributions too.
          - { runner: ubuntu-24.04, name: linux-x86_64, container: "rust:1.95-bookworm" }
          - { runner: ubuntu-24.04-arm, name: linux-arm64, container: "rust:1.95-bookworm" }
          - { runner: macos-26, name: macos-arm64 }
          - { runner: windows-2025, name: windows-x86_64 }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    env:
      ARCHIVE: waste-${{ matrix.name }}
    steps:
      - uses: actions/checkout@v7
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked
      - run: cargo build --locked --release -p waste-cli
      - run: cargo build --locked --release -p waste-ffi
      - name: Pack the command, the library and the docs
        run: |
          mkdir "$ARCHIVE"
          cp -R README.md LICENSE docs waste-ffi/include "$ARCHIVE"
          for file in waste waste.exe libwaste.{a,so,dylib} waste.{lib,dll,dll.lib}; do
            if [[ -f target/release/$file ]]; then cp "target/release/$file" "$ARCHIVE"; fi
          done
          tar -czf "$ARCHIVE.tar.gz" "$ARCHIVE"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ env.ARCHIVE }}
          path: ${{ env.ARCHIVE }}.tar.gz
