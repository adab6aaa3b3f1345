//! A web server on loopback for the files that a script makes.

use std::path::PathBuf;

use sandbox_core::{HostRule, Network, Runner, SandboxSpec, Size};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::{debian, stdout};

pub(crate) struct Site {
    port: u16,
    _files: tempfile::TempDir,
    _server: JoinSet<()>,
}

impl Site {
    /// Runs `script` in a sandbox and serves the folder `site` that it leaves.
    pub(crate) async fn made_by(runner: &Runner, script: &str) -> Self {
        let files = tempfile::tempdir().unwrap();
        let sandbox = runner.create(SandboxSpec::new().image(debian().await)).await.unwrap();
        stdout(&sandbox, &format!("set -e; mkdir site\n{script}")).await;
        sandbox.copy_out("site", &files, Size::mib(16)).await.unwrap();
        sandbox.destroy().await.unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, root, mut server) = (listener.local_addr().unwrap().port(), files.path().to_owned(), JoinSet::new());
        server.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(answer(client, root.clone()));
            }
        });
        Self { port, _files: files, _server: server }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// A network that reaches this site and nothing else.
    pub(crate) fn only(&self) -> Network {
        Network::Allow(vec![format!("127.0.0.1:{}", self.port).parse::<HostRule>().unwrap().allow_private()])
    }
}

async fn answer(mut client: TcpStream, root: PathBuf) -> std::io::Result<()> {
    let head = crate::relay::read_through(&mut client, b"\r\n\r\n").await?;
    let path = root.join(head.split([' ', '?']).nth(1).unwrap().trim_start_matches('/'));
    let (path, kind) = if path.is_dir() { (path.join("index.html"), "text/html") } else { (path, "text/plain") };
    let (status, body) = std::fs::read(path).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all(&[head.as_bytes(), &body].concat()).await
}
