//! A socket in front of the daemon, through which a test watches requests and makes them go wrong.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sandbox_docker::DockerConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// What becomes of one request.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Pass,
    /// Keeps it from the daemon until [`Relay::release`].
    Hold,
    /// Answers it with this status and message.
    Refuse(u16, &'static str),
    /// Adds this warning to the answer to a create.
    Warn(&'static str),
    /// Puts an init process in front of the guest, which then fails its self-test.
    DisplaceTheGuest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Line {
    Up,
    Cut,
    Silent,
}

struct Shared {
    decide: Box<dyn Fn(&str) -> Action + Send + Sync>,
    requests: Mutex<Vec<String>>,
    released: watch::Sender<bool>,
    line: watch::Sender<Line>,
}

pub(crate) struct Relay {
    folder: tempfile::TempDir,
    shared: Arc<Shared>,
    _listener: JoinSet<()>,
}

pub(crate) fn daemon_socket() -> String {
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock").to_owned()
}

impl Relay {
    /// `decide` is given each request's first line.
    pub(crate) fn new(decide: impl Fn(&str) -> Action + Send + Sync + 'static) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join("docker.sock")).unwrap();
        let (released, line) = (watch::Sender::new(false), watch::Sender::new(Line::Up));
        let shared = Arc::new(Shared { decide: Box::new(decide), requests: Mutex::default(), released, line });
        let (mut task, serving) = (JoinSet::new(), shared.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, serving.clone()));
            }
        });
        Self { folder, shared, _listener: task }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path().join("docker.sock")
    }

    pub(crate) fn config(&self) -> DockerConfig {
        DockerConfig::new().host(self.path().to_str().unwrap())
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub(crate) async fn wait_for(&self, part: &str) {
        crate::support::eventually(part, async || self.requests().iter().any(|line| line.contains(part))).await;
    }

    pub(crate) fn release(&self) {
        self.shared.released.send_replace(true);
    }

    /// Closes every connection, now and until [`Self::mend`].
    pub(crate) fn cut(&self) {
        self.shared.line.send_replace(Line::Cut);
    }

    /// Keeps every connection open and passes nothing on.
    pub(crate) fn fall_silent(&self) {
        self.shared.line.send_replace(Line::Silent);
    }

    pub(crate) fn mend(&self) {
        self.shared.line.send_replace(Line::Up);
    }
}

async fn serve(mut client: UnixStream, shared: Arc<Shared>) -> std::io::Result<()> {
    let mut daemon = UnixStream::connect(daemon_socket()).await?;
    let mut line = shared.line.subscribe();
    tokio::select! {
        biased;
        () = async { drop(line.wait_for(|line| *line != Line::Up).await) } => {}
        done = exchange(&mut client, &mut daemon, &shared) => return done,
    }
    drop(line.wait_for(|line| *line != Line::Silent).await);
    Ok(())
}

async fn exchange(client: &mut UnixStream, daemon: &mut UnixStream, shared: &Shared) -> std::io::Result<()> {
    let first_line = read_through(client, b"\r\n").await?;
    shared.requests.lock().unwrap().push(first_line.clone());
    let action = (shared.decide)(&first_line);
    if let Action::Hold = action {
        drop(shared.released.subscribe().wait_for(|released| *released).await);
    }
    let (status, body) = match action {
        Action::Pass | Action::Hold => {
            daemon.write_all(first_line.as_bytes()).await?;
            return tokio::io::copy_bidirectional(client, daemon).await.map(drop);
        }
        Action::DisplaceTheGuest => {
            let mut request = first_line + &read_through(client, br#""Init":false"#).await?;
            if request.contains("sandbox-runner-guest") {
                request = request.replace(r#""Init":false"#, r#""Init":true "#);
            }
            daemon.write_all(request.as_bytes()).await?;
            return tokio::io::copy_bidirectional(client, daemon).await.map(drop);
        }
        Action::Refuse(status, message) => (status, serde_json::json!({"message": message})),
        Action::Warn(warning) => {
            daemon.write_all(first_line.as_bytes()).await?;
            let (mut from_daemon, mut to_daemon) = daemon.split();
            let answer = tokio::select! {
                answer = read_through(&mut from_daemon, b"}") => answer?,
                sent = tokio::io::copy(client, &mut to_daemon) => return sent.map(drop),
            };
            let mut body: serde_json::Value = serde_json::from_str(&answer[answer.find('{').unwrap()..])?;
            body["Warnings"] = serde_json::json!([warning]);
            (201, body)
        }
    };
    let body = body.to_string();
    client.write_all(format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    tokio::io::copy(client, &mut tokio::io::sink()).await.map(drop)
}

pub(crate) async fn read_through(stream: &mut (impl AsyncReadExt + Unpin), end: &[u8]) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end) {
        bytes.push(stream.read_u8().await?);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
