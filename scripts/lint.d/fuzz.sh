# shellcheck shell=bash
# The fuzz targets are outside the workspace. Nothing is linked here, so libFuzzer itself is not compiled.
rustfmt --edition 2024 --check fuzz/src/*.rs fuzz/fuzz_targets/*.rs
cp Cargo.lock fuzz/
CUSTOM_LIBFUZZER_PATH=$PWD/fuzz/libunused.a CARGO_PROFILE_DEV_DEBUG=false \
  cargo clippy --quiet --manifest-path fuzz/Cargo.toml --target-dir "${CARGO_TARGET_DIR:-target}" -- -D warnings
