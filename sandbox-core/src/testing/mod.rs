//! The test kit: the conformance suite that proves a backend, and a scripted backend for unit tests.
//!
//! The suite is a test binary of its own, declared with `harness = false`:
//!
//! ```no_run
//! # use sandbox_core::{Result, Runner, testing::{ScriptedBackend as MyBackend, Suite, Target}};
//! fn main() -> std::process::ExitCode {
//!     Suite::new().target(Target::new("mine", || async { Ok(Runner::new(MyBackend::new())) })).run()
//! }
//! ```
//!
//! Each case is a test named `target::group::case`. Where the backend lacks a capability, the case passes only if
//! asking for it is refused. Sandboxes need a POSIX shell and the tools that BusyBox has.

/// Lists `async fn(Fixture)`s as the cases of the module that it stands in.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(in crate::testing) const CASES: &[crate::testing::suite::BuiltIn] =
            &[$((module_path!(), stringify!($case), |fixture| Box::pin($case(fixture)))),*];
    };
}

mod cases;
mod fixture;
mod readme;
mod scripted;
mod suite;

pub use self::{
    fixture::Fixture,
    scripted::ScriptedBackend,
    suite::{Suite, Target},
};
