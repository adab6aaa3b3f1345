//! An archive that the guest unpacks stays in its folder.
#![no_main]
#![allow(dead_code, reason = "only a part of the guest is included")]

#[path = "../../sandbox-guest/guest/worker/failure.rs"]
mod failure;
#[path = "../../sandbox-guest/guest/sys.rs"]
mod sys;
#[path = "../../sandbox-guest/guest/worker/tar.rs"]
mod tar;
#[path = "../../sandbox-guest/guest/worker/unpack.rs"]
mod unpack;

use sandbox_guest::wire;
use sandbox_runner_fuzz::{archive, assert_contained};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_contained(|folder| drop(unpack::unpack(folder, &mut &archive(input)[..])));
});
