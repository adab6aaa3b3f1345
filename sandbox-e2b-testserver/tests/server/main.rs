//! Holds the test server to what is known of the real ones: recorded replies, and the official SDK.
//!
//! `wire/` holds the replies of envd 0.5.13 and 0.6.13 built from source, and of CubeAPI before a stub scheduler.
#![cfg(target_os = "linux")]

mod cube;
mod envd;
mod recording;

use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};

fn client() -> reqwest::Client {
    #[allow(deprecated, reason = "reqwest wants a provider, though these tests use no TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().build().unwrap()
}

#[test]
#[ignore = "needs root and the e2b Python package"]
fn the_official_python_sdk_passes() {
    let python = std::env::var("SANDBOX_TEST_E2B_PYTHON").expect("scripts/setup.d/40-e2b.sh sets this variable");
    let server = TestServer::start(Dialect::E2b);
    server.configure(|settings| settings.page_size = 1);
    let output = std::process::Command::new(python)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/sdk.py"))
        .env_clear()
        .env("E2B_API_KEY", API_KEY)
        .env("E2B_API_URL", server.api_url())
        .env("E2B_SANDBOX_URL", server.proxy_url())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.stdout, b"passed\n");
    assert!(server.sandboxes().is_empty());
}
