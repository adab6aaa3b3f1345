use std::sync::Arc;

use sandbox_core::agent::{MemorySessionStore, Sessions};
use sandbox_core::util::random_hex;
use sandbox_core::{Command, Runner, SandboxSpec};
use sandbox_docker::DockerBackend;
use serde_json::json;

use crate::server::{Accounts, Server, eventually};

#[tokio::test]
#[ignore = "needs Docker and the image sandbox-runner-test:debian"]
async fn a_terminal_on_docker_types_resizes_hangs_up_and_is_cut_off() {
    let runner = Runner::new(DockerBackend::connect().await.unwrap());
    let image = runner.backend().images().unwrap().pin("sandbox-runner-test:debian").await.unwrap();
    let (accounts, sessions) = (Accounts::default(), Sessions::new(runner, Arc::new(MemorySessionStore::new())));
    let session = format!("ada-{}", random_hex(8));
    let sandbox = sessions.open(&session, SandboxSpec::new().image(image)).await.unwrap().sandbox;
    let server = Server::start(accounts.router().sessions(sessions.clone())).await;
    let sleeps = async |expected: &str| {
        let list = Command::shell("pgrep -ax sleep | cut -d' ' -f3 | sort | xargs");
        eventually(async || (sandbox.exec(list.clone()).await.unwrap().stdout.text().trim() == expected).then_some(()))
            .await;
    };

    let mut socket = server.open(&session, "terminal").await;
    socket.send("echo $((6 * 7))-$(stty size)\n").await;
    socket.expect("42-24 80").await;
    socket.send_json(json!({ "type": "resize", "cols": 132, "rows": 43 })).await;
    socket.send("stty size\n").await;
    socket.expect("43 132").await;
    socket.send("nohup sleep 1001 >/dev/null 2>&1 & sleep 1002 & sleep 1003\n").await;
    sleeps("1001 1002 1003").await;
    drop(socket);
    sleeps("1001").await;

    let mut socket = server.open(&session, "terminal").await;
    assert_eq!(socket.json().await["reattached"], false);
    socket.send("exit 7\n").await;
    assert_eq!(socket.json().await, json!({ "type": "exit", "code": 7 }));

    let mut socket = server.open(&session, "terminal").await;
    socket.send("sleep 1004\n").await;
    sleeps("1001 1004").await;
    accounts.signed_out.lock().unwrap().insert("login-of-ada".into());
    assert_eq!(socket.reason().await, "ACCESS_REVOKED");
    sleeps("1001").await;

    accounts.signed_out.lock().unwrap().clear();
    let mut socket = server.open(&session, "terminal").await;
    socket.json().await;
    sessions.end(&session).await.unwrap();
    assert_eq!(socket.reason().await, "SANDBOX_EXPIRED");
}
