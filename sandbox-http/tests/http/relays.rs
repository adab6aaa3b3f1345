use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sandbox_core::agent::{MemorySessionStore, SessionStore, Sessions};
use sandbox_core::{Result, Runner, SandboxSpec, Signal};
use sandbox_http::HttpConfig;
use serde_json::json;

use crate::fake::Fake;
use crate::server::{Accounts, Server, Socket, answer, eventually};

const HANDSHAKE: &[u8] = b"RFB 003.008\n\x01\x01";

struct Rig {
    fake: Fake,
    accounts: Accounts,
    sessions: Sessions,
    server: Server,
}

async fn rig(config: HttpConfig) -> Rig {
    let (fake, accounts) = (Fake::new(), Accounts::default());
    let sessions = Sessions::new(Runner::new(fake.clone()), Arc::new(MemorySessionStore::new()));
    sessions.open("ada-1", SandboxSpec::new()).await.unwrap();
    let server = Server::start(accounts.router().config(config).sessions(sessions.clone())).await;
    Rig { fake, accounts, sessions, server }
}

fn quick() -> HttpConfig {
    HttpConfig::new().recheck(Duration::from_secs(1))
}

/// Opens a relay and waits until it carries bytes.
async fn live(server: &Server, purpose: &str) -> Socket {
    let mut socket = server.open("ada-1", purpose).await;
    socket.send(HANDSHAKE).await;
    assert_eq!(socket.take(HANDSHAKE.len()).await.unwrap(), HANDSHAKE);
    socket
}

/// A store in which what should last two minutes lasts a millisecond.
#[derive(Debug)]
struct Hurried(Arc<dyn SessionStore>);

#[async_trait]
impl SessionStore for Hurried {
    async fn get(&self, key: &str) -> Result<Option<String>> {
        self.0.get(key).await
    }

    async fn put_if(&self, key: &str, expected: Option<&str>, value: &str, lifetime: Duration) -> Result<bool> {
        if lifetime != Duration::from_mins(2) {
            return self.0.put_if(key, expected, value, lifetime).await;
        }
        let stored = self.0.put_if(key, expected, value, Duration::from_millis(1)).await;
        while self.0.get(key).await?.is_some() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        stored
    }

    async fn remove_if(&self, key: &str, expected: &str) -> Result<bool> {
        self.0.remove_if(key, expected).await
    }
}

/// Three replicas, each with its own connection to one store.
async fn check_replicas(stores: [Arc<dyn SessionStore>; 3]) {
    let (runner, accounts) = (Runner::new(Fake::new()), Accounts::default());
    let [a, b, c] = stores;
    let sessions = [a, b, Arc::new(Hurried(c))].map(|store| Sessions::new(runner.clone(), store));
    for session in ["ada-1", "ada-2"] {
        sessions[0].open(session, SandboxSpec::new()).await.unwrap();
    }
    let start = async |index: usize| Server::start(accounts.router().sessions(sessions[index].clone())).await;
    let (one, two, hurried) = (start(0).await, start(1).await, start(2).await);
    let refusal = async |session, purpose, ticket: &str, user| two.connect(session, purpose, ticket, user).await.err();

    let ticket = one.ticket("ada-1", "terminal").await;
    let racing = (0..8).map(|index| [&one, &two][index % 2].connect("ada-1", "terminal", &ticket, "ada"));
    let outcomes = futures::future::join_all(racing).await;
    assert_eq!(outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect::<Vec<_>>(), [&401; 7]);
    assert_eq!(refusal("ada-1", "terminal", &ticket, "").await, Some(401), "reused");
    assert_eq!(refusal("ada-1", "terminal", &one.ticket("ada-1", "terminal").await, "").await, None, "the control");
    assert_eq!(
        refusal("ada-1", "terminal", &hurried.ticket("ada-1", "terminal").await, "").await,
        Some(401),
        "expired"
    );
    assert_eq!(refusal("ada-2", "terminal", &one.ticket("ada-1", "terminal").await, "").await, Some(401), "session");
    assert_eq!(refusal("ada-1", "desktop", &one.ticket("ada-1", "terminal").await, "").await, Some(401), "purpose");
    assert_eq!(refusal("ada-1", "terminal", &one.ticket("ada-1", "terminal").await, "bob").await, Some(401), "actor");

    let mut first = live(&one, "desktop").await;
    assert_eq!(two.open("ada-1", "desktop").await.reason().await, "DESKTOP_BUSY");
    first.send_json(json!("text is not RFB")).await;
    assert_eq!(first.reason().await, "BAD_FRAME");
    live(&two, "desktop").await;

    let ticket = one.ticket("ada-1", "terminal").await;
    accounts.signed_out.lock().unwrap().insert("login-of-ada".into());
    assert_eq!(refusal("ada-1", "terminal", &ticket, "").await, Some(403), "signed out since");
}

#[tokio::test]
async fn tickets_and_desktop_slots_hold_across_replicas() {
    let store: Arc<dyn SessionStore> = Arc::new(MemorySessionStore::new());
    check_replicas([store.clone(), store.clone(), store]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tickets_and_desktop_slots_hold_across_replicas_on_redis() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = tokio::process::Command::new("redis-server");
    command.args(["--port", "0", "--unixsocket", "socket", "--save", "", "--logfile", "log"]);
    let _server = command.current_dir(&folder).kill_on_drop(true).spawn().expect("redis-server is installed");
    let url = format!("unix://{}/socket", folder.path().display());
    let connect =
        async || Arc::new(eventually(async || sandbox_store::RedisSessionStore::connect(&url).await.ok()).await);
    check_replicas([connect().await, connect().await, connect().await]).await;
}

#[tokio::test]
async fn a_terminal_takes_keys_and_sizes_and_is_hung_up_when_its_client_leaves() {
    let Rig { fake, server, .. } = rig(quick()).await;
    let mut socket = server.open("ada-1", "terminal").await;
    assert_eq!(socket.json().await, json!({ "type": "ready", "reattached": false }));
    socket.send_json(json!({ "type": "input", "data": "é" })).await;
    socket.send_json(json!({ "type": "resize", "cols": 100, "rows": 30 })).await;
    socket.expect("é100x30").await;
    drop(socket);
    assert_eq!(eventually(async || fake.signals.lock().unwrap().first().copied()).await, Signal::Hangup);

    let mut socket = live(&server, "terminal").await;
    socket.send_json(json!({ "type": "resize", "cols": 0, "rows": 0 })).await;
    assert_eq!(socket.reason().await, "BAD_FRAME");
}

#[tokio::test]
async fn a_relay_ends_when_access_cannot_be_confirmed() {
    let Rig { accounts, server, .. } = rig(quick()).await;
    let sockets = [live(&server, "terminal").await, live(&server, "desktop").await];
    *accounts.broken.lock().unwrap() = true;
    for socket in sockets {
        assert_eq!(socket.reason().await, "ACCESS_REVOKED");
    }
}

#[tokio::test]
async fn an_expired_and_a_rebuilt_sandbox_each_have_their_own_error() {
    let Rig { sessions, server, .. } = rig(quick()).await;
    let socket = live(&server, "desktop").await;
    sessions.open("ada-1", SandboxSpec::new()).await.unwrap().sandbox.destroy().await.unwrap();
    assert_eq!(socket.reason().await, "SANDBOX_EXPIRED");
    let (status, body) = server.ask_ticket("ada-1", "terminal").await;
    assert_eq!((status, &body["error"]["kind"]), (410, &json!("sandbox_expired")));
    assert_eq!(server.ask_ticket("ada-9", "terminal").await.0, 404);

    sessions.open("ada-1", SandboxSpec::new()).await.unwrap();
    let socket = live(&server, "desktop").await;
    sessions.open("ada-1", SandboxSpec::new().profile("other")).await.unwrap();
    assert_eq!(socket.reason().await, "SANDBOX_REBUILT");
}

#[tokio::test]
async fn only_keys_and_the_pointer_keep_a_desktop_open() {
    let Rig { server, .. } = rig(HttpConfig::new().idle_disconnect(Duration::from_secs(300))).await;
    let mut socket = live(&server, "desktop").await;
    // Each round trip is followed by a jump of the clock, so 150 of them take 450 seconds.
    let mut repeat = async |message: &[u8]| {
        for _ in 0..150 {
            socket.send(message).await;
            socket.take(message.len()).await?;
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(3)).await;
            tokio::time::resume();
        }
        Ok::<_, String>(())
    };
    assert_eq!(repeat(&[4, 1, 0, 0, 0, 0, 0, 97]).await, Ok(()));
    assert_eq!(repeat(&[5, 0, 0, 1, 0, 1]).await, Ok(()));
    assert_eq!(repeat(&[3, 1, 0, 0, 0, 0, 0, 9, 0, 9]).await, Err("IDLE".to_owned()));
}

#[tokio::test]
async fn relays_and_frames_are_limited() {
    let Rig { server, .. } = rig(quick().max_relays(1)).await;
    let mut socket = live(&server, "terminal").await;
    let ticket = server.ticket("ada-1", "terminal").await;
    assert_eq!(server.connect("ada-1", "terminal", &ticket, "").await.err(), Some(429));

    // Only the header of a 1 GiB frame is sent, so the refusal cannot have waited for the rest.
    socket.send_raw(&[0x82, 0xff, 0, 0, 0, 0, 0x40, 0, 0, 0, 1, 2, 3, 4]).await;
    assert_eq!(socket.reason().await, "FRAME_TOO_LARGE");
    eventually(async || server.connect("ada-1", "terminal", &ticket, "").await.ok()).await;
}

#[tokio::test]
async fn a_router_starts_and_ends_sessions_only_if_it_was_told_how() {
    let Rig { accounts, sessions, server, .. } = rig(quick()).await;
    let end = async |server: &Server| answer(server.request("ada", "DELETE", "/api/v1/sessions/ada-2/sandbox")).await.0;
    assert_eq!(end(&server).await, 403);

    let router =
        accounts.router().sessions(sessions.clone()).open_sessions_with(|_, _| async { Ok(SandboxSpec::new()) });
    let server = Server::start(router).await;
    server.ticket("ada-2", "terminal").await;
    assert!(sessions.bound("ada-2").await.unwrap().is_some());
    assert_eq!(end(&server).await, 204);
    assert_eq!(sessions.bound("ada-2").await.unwrap(), None);
}
