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

env:
  CARGO_INCREMENTAL: "0"
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  host:
    name: Host backend on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The default toolchain, because sandboxes do not inherit RUSTUP_TOOLCHAIN.
      - run: rustup default "$RUSTUP_TOOLCHAIN"
      - name: The quickstart, with nothing installed
        run: cargo run --locked --example quickstart
      - name: Install bubblewrap and let it make namespaces
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: cargo test --locked --no-fail-fast -p sandbox-runner-host -- --include-ignored

  windows:
    name: Windows compiles
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
        shell: bash
      - run: cargo check --locked -p sandbox-runner

  everything:
    name: Linters and every backend
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup default "$RUSTUP_TOOLCHAIN" && rustup component add clippy rustfmt
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The E2B test server and the Kubernetes cluster make namespaces and mounts, which takes root.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
