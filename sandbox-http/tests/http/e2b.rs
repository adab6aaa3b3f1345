use std::sync::Arc;

use sandbox_core::agent::{MemorySessionStore, Sessions};
use sandbox_core::{Runner, SandboxSpec};
use sandbox_e2b::{E2bBackend, E2bConfig};
use sandbox_e2b_testserver::{API_KEY, Dialect, Fault, TestServer};
use tempfile::TempDir;

use crate::server::{Accounts, Server};

async fn start(provider: &TestServer, template: &str) -> (TempDir, Sessions, Server) {
    let state = tempfile::tempdir().unwrap();
    let config = E2bConfig::new().api_url(provider.api_url()).proxy_url(provider.proxy_url()).api_key(API_KEY);
    let config = config.allow_private(true).state_dir(state.path()).template(template);
    let runner = Runner::new(E2bBackend::new(config).await.unwrap());
    let sessions = Sessions::new(runner, Arc::new(MemorySessionStore::new()));
    sessions.open("ada-1", SandboxSpec::new()).await.unwrap();
    let server = Server::start(Accounts::default().router().sessions(sessions.clone())).await;
    (state, sessions, server)
}

#[tokio::test]
#[ignore = "needs root, Xvfb, x11vnc and websockify"]
async fn the_relay_carries_a_handshake_and_a_screen_update_from_a_real_desktop() {
    let provider = TestServer::start(Dialect::E2b);
    let (_state, sessions, server) = start(&provider, "desktop").await;
    let mut socket = server.open("ada-1", "desktop").await;

    assert_eq!(socket.take(12).await.unwrap(), b"RFB 003.008\n");
    socket.send("RFB 003.008\n").await;
    assert_eq!(socket.take(2).await.unwrap(), [1, 1], "the one security type asks for no password");
    socket.send([1]).await;
    assert_eq!(socket.take(4).await.unwrap(), [0; 4]);
    socket.send([1]).await;
    let screen = socket.take(24).await.unwrap();
    socket.take(u32::from_be_bytes(screen[20..].try_into().unwrap()) as usize).await.unwrap();

    // With no encodings announced, the top left 64 by 64 pixels come raw, in as many rectangles as the server likes.
    socket.send([3, 0, 0, 0, 0, 0, 0, 64, 0, 64]).await;
    let number = |bytes: &[u8]| usize::from(u16::from_be_bytes([bytes[0], bytes[1]]));
    let (update, mut pixels) = (socket.take(4).await.unwrap(), 0);
    for _ in 0..number(&update[2..]) {
        let rectangle = socket.take(12).await.unwrap();
        assert_eq!(rectangle[8..], [0; 4]);
        let area = number(&rectangle[4..]) * number(&rectangle[6..]);
        pixels += socket.take(area * usize::from(screen[4] / 8)).await.map(|_| area).unwrap();
    }
    assert!(update[0] == 0 && pixels > 0, "{update:?}");

    sessions.open("ada-1", SandboxSpec::new().env("CHANGED", "1")).await.unwrap();
    assert_eq!(socket.reason().await, "SANDBOX_REBUILT");
    sessions.end("ada-1").await.unwrap();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_terminal_attaches_again_after_a_cut_on_either_side() {
    let provider = TestServer::start(Dialect::E2b);
    let (_state, sessions, server) = start(&provider, "base").await;
    let mut socket = server.open("ada-1", "terminal").await;
    assert_eq!(socket.json().await["reattached"], false);
    socket.send("kept=$((6 * 7)); echo set-$kept\n").await;
    socket.expect("set-42").await;
    drop(socket);

    provider.inject("POST /process.Process/Connect", 1, Fault::CutBody(2000));
    let mut socket = server.open("ada-1", "terminal").await;
    assert_eq!(socket.json().await["reattached"], true);
    socket.send("seq 2000; while :; do echo still-$kept; sleep 0.1; done\n").await;
    socket.expect("still-42").await;
    assert_eq!(provider.requests("POST /process.Process/Connect").len(), 2);
    sessions.end("ada-1").await.unwrap();
}
