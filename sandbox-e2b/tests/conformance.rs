//! The conformance suite, through the test server in both dialects, direct and by gateway.
//!
//! With `SANDBOX_TEST_E2B_LIVE=1` it runs instead on the cluster that E2B's usual variables name, and deletes what
//! it makes.

use std::process::ExitCode;

use sandbox_core::{
    Runner,
    testing::{Suite, Target},
};
use sandbox_e2b::{E2bBackend, E2bConfig};

fn main() -> ExitCode {
    let Some(live) = std::env::var_os("SANDBOX_TEST_E2B_LIVE") else { return imitated() };
    let config = E2bConfig::new().allow_private(live == "private");
    Suite::new().target(target("live", config)).run()
}

fn target(name: &str, config: E2bConfig) -> Target {
    let open = move || {
        let config = config.clone();
        async { Ok(Runner::new(E2bBackend::new(config).await?)) }
    };
    Target::new(name, open).fixed_sizes(true)
}

#[cfg(not(target_os = "linux"))]
fn imitated() -> ExitCode {
    Suite::new().run()
}

#[cfg(target_os = "linux")]
fn imitated() -> ExitCode {
    use std::{sync::Arc, sync::OnceLock, time::Duration};

    use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};

    let state = tempfile::tempdir().unwrap();
    let mut suite = Suite::new();
    for (name, dialect, by_gateway) in [
        ("e2b", Dialect::E2b, false),
        ("cube_gateway", Dialect::Cube, true),
        ("e2b_gateway", Dialect::E2b, true),
        ("cube", Dialect::Cube, false),
    ] {
        let (server, state) = (Arc::new(OnceLock::new()), state.path().to_owned());
        let open = move || {
            let server = server.get_or_init(|| TestServer::start(dialect));
            // The lease is the least time that an idle sandbox lives, which one case waits out.
            let mut config = (E2bConfig::new().api_url(server.api_url()).api_key(API_KEY).allow_private(true))
                .template("base")
                .lease(Duration::from_secs(20))
                .state_dir(&state);
            if by_gateway {
                config = config.proxy_url(server.proxy_url());
            }
            async { Ok(Runner::new(E2bBackend::new(config).await?)) }
        };
        suite = suite.target(Target::new(name, open).fixed_sizes(true).toolchains(name == "e2b").ignored(true));
    }
    suite.run()
}
