# shellcheck shell=bash
# The fuzz targets are outside the workspace, and building them takes too long for every change.
rustfmt --edition 2024 --check fuzz/src/*.rs fuzz/fuzz_targets/*.rs
