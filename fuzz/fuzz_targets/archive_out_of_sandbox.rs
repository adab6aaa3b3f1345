//! An archive from a sandbox, extracted on the caller's disk, stays in its folder and within its limit.
#![no_main]

use sandbox_core::Size;
use sandbox_runner_fuzz::{archive, assert_contained};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_contained(|folder| {
        if let Ok(copied) = sandbox_core::archive::extract(&archive(input)[..], folder, Size::kib(2)) {
            assert!(copied.bytes <= 2048);
        }
    });
});
