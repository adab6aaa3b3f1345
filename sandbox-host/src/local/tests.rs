//! The allow-list's part of this code path, which only Seatbelt offers to users.

use futures::StreamExt;
use sandbox_core::SandboxSpec;
use sandbox_core::backend::RawEvent;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;
use crate::HostConfig;
use crate::host::{Host, Purpose};
use crate::state::Name;

/// Landlock gives a command no sockets, so the test plays the command's client, with the command's variables.
#[tokio::test]
#[ignore = "needs Landlock and curl"]
async fn a_command_gets_the_proxy_and_learns_what_it_refused() {
    narrow_during_a_command(false).await;
}

#[tokio::test]
#[ignore = "needs Landlock and curl"]
async fn another_caller_s_narrowing_reaches_a_running_command() {
    narrow_during_a_command(true).await;
}

async fn narrow_during_a_command(by_another_caller: bool) {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = server.accept().await {
            _ = stream.read(&mut [0; 4096]).await;
            _ = stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await;
        }
    });
    let state = tempfile::tempdir().unwrap();
    let host = Arc::new(Host::new(HostConfig::new().state_dir(state.path())).unwrap());
    let engine = Engine::Landlock { version: crate::linux::landlock::version(None).unwrap() };
    let spec = SandboxSpec::new().network(Network::allow([format!("{address}+private")]).unwrap());
    let attached = engine.create(&host, &spec.detached(by_another_caller), Purpose::Work).await.unwrap();
    let (name, instance) = (Name::parse(attached.info.id.name()).unwrap(), attached.instance);

    let mut request = SpawnRequest::new(Program::Shell(r#"printf %s "$http_proxy"; cat"#.into()));
    request.stdin = true;
    let mut process = instance.spawn(request).await.unwrap();
    let Some(Ok(RawEvent::Stdout(proxy))) = process.events.next().await else { panic!("the command has no proxy") };
    let status = async || {
        let mut curl = std::process::Command::new("curl");
        curl.args([
            "-qso",
            "/dev/null",
            "-w",
            "%{http_code}",
            "--noproxy",
            "",
            "-x",
            str::from_utf8(&proxy).unwrap(),
            &address,
        ]);
        blocking(move || Ok(curl.output().unwrap().stdout)).await.unwrap()
    };
    assert_eq!(status().await, b"204");
    if by_another_caller {
        let other = engine.connect(Site::reopen(&host, name).unwrap()).await.unwrap();
        other.instance.set_network(&Network::None).await.unwrap();
        let narrowed = async {
            while status().await != b"403" {
                tokio::time::sleep(LIST_INTERVAL).await;
            }
        };
        tokio::time::timeout(Duration::from_mins(2), narrowed).await.unwrap();
    } else {
        instance.set_network(&Network::None).await.unwrap();
    }
    assert_eq!(status().await, b"403");

    process.control.close_stdin().await.unwrap();
    let Some(Ok(RawEvent::Exit(exit))) = process.events.next().await else { panic!("the command did not end") };
    assert_eq!(exit.denied_hosts, Some(vec![address]));
    host.state.destroy(name).unwrap();
}
