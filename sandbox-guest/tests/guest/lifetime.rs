//! Detached guests: further clients, reconnecting, the idle limit and the lifetime.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use sandbox_core::backend::{Instance, RawEvent};
use sandbox_core::{ErrorKind, Result};
use sandbox_guest::{Client, ClientConfig, Launch, Transport};
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::network::{allow, echo_server};
use crate::support::*;

/// A loaded machine can let a short idle limit run out between two steps, so a scenario gets longer ones after that.
async fn with_idle_limits(scenario: impl AsyncFn(Duration) -> Result<()>) {
    for seconds in [1, 6] {
        if scenario(Duration::from_secs(seconds)).await.is_ok() {
            return;
        }
    }
    scenario(Duration::from_secs(60)).await.unwrap();
}

async fn run(client: &Client, script: &str) -> Result<Vec<RawEvent>> {
    client.spawn(shell(script)).await?.events.try_collect().await
}

pub(crate) struct Detached {
    child: Child,
    socket: PathBuf,
    _folder: TempDir,
}

impl Detached {
    pub(crate) fn start(idle: Duration, lifetime: Duration) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let listener = OwnedFd::from(std::os::unix::net::UnixListener::bind(&socket).unwrap());
        let launch = Launch::new().detached(idle, lifetime).first_contact(PATIENCE).without_stdio().listen_fd(3);
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"exec "$0" "$@" 3<&0 </dev/null"#]).arg(program()).args(launch.arguments());
        let child = command.env_clear().stdin(listener).kill_on_drop(true).spawn().unwrap();
        Self { child, socket, _folder: folder }
    }

    pub(crate) async fn connect(&self, config: ClientConfig) -> Client {
        Client::connect(dial(self.socket.clone()).await, config).await.unwrap()
    }

    async fn ends(&mut self) {
        assert!(soon(self.child.wait()).await.unwrap().success());
    }
}

async fn dial(socket: PathBuf) -> Transport {
    let (reader, writer) = UnixStream::connect(socket).await.unwrap().into_split();
    Transport::new(reader, writer)
}

#[tokio::test]
async fn a_client_that_leaves_takes_its_commands_and_not_its_background_jobs() {
    let mut guest = Detached::start(PATIENCE * 10, PATIENCE * 10);
    let (leaving, staying) = (guest.connect(config()).await, guest.connect(config()).await);
    let job = finish(leaving.spawn(shell("sleep 300 & echo $!")).await.unwrap()).await.ok();
    let mut process = leaving.spawn(shell("echo $$; sleep 300")).await.unwrap();
    let command = line(&mut process).await;
    leaving.close().await;
    assert_eq!(process.events.next().await.unwrap().unwrap_err().kind(), ErrorKind::Lost);
    let error = leaving.keep_alive().await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::SandboxGone, false));
    eventually(async || !exists(&command)).await;
    assert!(exists(&job));

    staying.shutdown().await;
    guest.ends().await;
    assert!(!exists(&job));
}

#[tokio::test]
async fn a_broken_stream_is_replaced_at_the_next_call() {
    let guest = Detached::start(PATIENCE * 10, PATIENCE * 10);
    let (near, mut far) = tokio::io::duplex(4096);
    let mut upstream = UnixStream::connect(&guest.socket).await.unwrap();
    let cable = tokio::spawn(async move { tokio::io::copy_bidirectional(&mut far, &mut upstream).await });
    let (socket, (reader, writer)) = (guest.socket.clone(), tokio::io::split(near));
    let config = config().redial(move || futures::FutureExt::map(dial(socket.clone()), Ok));
    let client = Client::connect(Transport::new(reader, writer), config).await.unwrap();

    let mut process = client.spawn(argv(&["sleep", "300"])).await.unwrap();
    cable.abort();
    let error = soon(process.events.next()).await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Lost, true));
    assert_eq!(finish(client.spawn(shell("echo again")).await.unwrap()).await.ok(), "again\n");
    client.shutdown().await;
}

#[tokio::test]
async fn a_running_command_is_activity() {
    with_idle_limits(async |idle| {
        let mut guest = Detached::start(idle, PATIENCE * 10);
        let client = Client::connect(dial(guest.socket.clone()).await, config()).await?;
        run(&client, &format!("sleep {}", idle.as_secs() + 1)).await?;
        let last_activity = Instant::now();
        client.keep_alive().await?;
        guest.ends().await;
        assert!(last_activity.elapsed() >= idle);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_hold_lasts_as_long_as_its_client() {
    with_idle_limits(async |idle| {
        let mut guest = Detached::start(idle, PATIENCE * 10);
        let client = Client::connect(dial(guest.socket.clone()).await, config().hold(idle / 10)).await?;
        tokio::time::sleep(idle * 3 / 2).await;
        client.keep_alive().await?;
        drop(client);
        guest.ends().await;
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn nothing_done_from_inside_is_activity() {
    let server = echo_server().await;
    with_idle_limits(async |idle| {
        let mut guest = Detached::start(idle, PATIENCE * 10);
        let client = Client::connect(dial(guest.socket.clone()).await, config().network(&allow(&[server]))).await?;
        let job = format!(
            r"exec 3<>/dev/tcp/127.0.0.1/${{https_proxy##*:}}; printf 'CONNECT 127.0.0.1:{server} HTTP/1.1\r\n\r\n' >&3
            head -n1 <&3; while sleep 0.1; do echo busy; echo busy >&3; done &"
        );
        let events = run(&client, &job).await?;
        assert!(matches!(&events[0], RawEvent::Stdout(bytes) if bytes.starts_with(b"HTTP/1.1 200")), "{events:?}");
        guest.ends().await;
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn the_lifetime_ends_even_a_busy_guest() {
    let (started, lifetime) = (Instant::now(), Duration::from_secs(2));
    let mut child = piped(Command::new(program()).args(Launch::new().lifetime(lifetime).arguments()));
    let work = async { run(&Client::connect(transport(&mut child), config()).await?, "sleep 300").await };
    soon(work).await.unwrap_err();
    assert!(soon(child.wait()).await.unwrap().success() && started.elapsed() >= lifetime);
}
