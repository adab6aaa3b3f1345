//! The conformance suite on each mechanism of this system. `SANDBOX_TEST_BWRAP` names another bubblewrap to try.

use std::process::ExitCode;

use sandbox_core::Runner;
use sandbox_core::testing::{Suite, Target};
use sandbox_host::{HostBackend, HostConfig, Mechanism};

fn main() -> ExitCode {
    let state = tempfile::tempdir().expect("a temporary folder can be made");
    let using = |mechanism| HostConfig::new().mechanism(mechanism).state_dir(state.path());
    let mut configs = Vec::new();
    if cfg!(target_os = "linux") {
        let bubblewrap =
            std::env::var_os("SANDBOX_TEST_BWRAP").into_iter().fold(using(Mechanism::Bubblewrap), HostConfig::bwrap);
        let landlock = using(Mechanism::Landlock);
        configs.extend([
            ("bubblewrap", bubblewrap),
            ("landlock_4", landlock.clone().max_landlock_abi(4)),
            ("landlock", landlock),
        ]);
    } else if cfg!(target_os = "macos") {
        configs.push(("seatbelt", using(Mechanism::Seatbelt)));
    }

    let targets = configs.into_iter().map(|(name, config)| {
        let open = move || {
            let config = config.clone();
            async { HostBackend::new(config).await.map(Runner::new) }
        };
        let column = match name {
            "bubblewrap" => name,
            "seatbelt" => "Seatbelt",
            _ => "Landlock",
        };
        let target = Target::new(name, open).ignored(true).toolchains(true).shares_loopback(true);
        target.in_readme(include_str!("../../README.md"), column)
    });
    targets.fold(Suite::new(), Suite::target).run()
}
