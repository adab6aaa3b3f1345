//! A backend of your own, proved by the conformance suite: `cargo run --features testing --example custom_backend`.
//!
//! This one starts bubblewrap for each command, and implements only what a backend must. Files, deadlines, output
//! limits, the shell, checkpoints and the agent tools all follow from that. It is for reading: the host backend is
//! much faster and confines more.

#[cfg(target_os = "linux")]
mod backend;
#[cfg(target_os = "linux")]
mod process;

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    use sandbox_runner::Runner;
    use sandbox_runner::testing::{Suite, Target};

    let target = Target::new("jail", || async { Ok(Runner::new(backend::Jails::default())) });
    // Under `cargo test` the cases wait for `--include-ignored`, as they need bubblewrap.
    Suite::new().target(target.shares_loopback(true).ignored(cfg!(test))).run()
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("this example needs Linux and bubblewrap");
    ExitCode::FAILURE
}
