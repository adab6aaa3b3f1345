//! The conformance suite, through the test server in both dialects, direct and by gateway.
//!
//! With `SANDBOX_TEST_E2B_LIVE=1` it runs instead on the cluster that E2B's usual variables name, and deletes what
//! it makes.

use std::process::ExitCode;

use sandbox_core::{
    Result, Runner,
    testing::{Suite, Target},
};
use sandbox_e2b::{E2bBackend, E2bConfig};

fn main() -> ExitCode {
    let Some(live) = std::env::var_os("SANDBOX_TEST_E2B_LIVE") else { return imitated() };
    let config = E2bConfig::new().allow_private(live == "private");
    Suite::new().target(Target::new("live", move || open(config.clone())).fixed_sizes(true)).run()
}

async fn open(config: E2bConfig) -> Result<Runner> {
    E2bBackend::new(config).await.map(Runner::new)
}

#[cfg(not(target_os = "linux"))]
fn imitated() -> ExitCode {
    Suite::new().run()
}

#[cfg(target_os = "linux")]
fn imitated() -> ExitCode {
    use std::{sync::OnceLock, time::Duration};

    use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};

    const README: &str = include_str!("../../README.md");
    /// This case waits out a lease, so it has targets with a short one. They come first, to wait beside the rest.
    const IDLE: &str = "lifecycle::idle_limit";
    /// Each dialect and each route runs everything once. The other two pairs differ only in how requests are routed.
    const ROUTED: [&str; 4] = ["commands::", "terminal::", "network::", "lifecycle::detached"];

    let state = tempfile::tempdir().unwrap();
    let target = |name: &str, dialect, by_gateway: bool, lease| {
        let (server, state) = (OnceLock::new(), state.path().to_owned());
        let open = move || {
            let server = server.get_or_init(|| TestServer::start(dialect));
            let config = E2bConfig::new().api_url(server.api_url()).api_key(API_KEY).allow_private(true);
            let config = config.template("base").lease(Duration::from_secs(lease)).state_dir(&state);
            open(if by_gateway { config.proxy_url(server.proxy_url()) } else { config })
        };
        Target::new(name, open).fixed_sizes(true).ignored(true)
    };
    let routed = |target: Target| match std::env::var_os("SANDBOX_TEST_E2B_ALL") {
        Some(_) => target.except(IDLE),
        None => target.only(ROUTED),
    };
    Suite::new()
        .target(target("e2b", Dialect::E2b, false, 20).only([IDLE]))
        .target(target("cube_gateway", Dialect::Cube, true, 20).only([IDLE]))
        .target(routed(target("e2b_gateway", Dialect::E2b, true, 600)))
        .target(routed(target("cube", Dialect::Cube, false, 600)))
        .target(target("e2b", Dialect::E2b, false, 600).except(IDLE).toolchains(true).in_readme(README, "E2B, Cube"))
        .target(target("cube_gateway", Dialect::Cube, true, 600).except(IDLE))
        .run()
}
