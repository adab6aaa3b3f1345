//! The usual ways to run a command, without this library.

use std::process::{Command, Stdio};

use bollard::{Docker, exec::StartExecResults, models::ExecConfig};
use futures::TryStreamExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::Outcome;

/// The isolation and limits that this library gives a container by default, as `docker run` takes them.
const HARDENED: &str = "--read-only --cap-drop=ALL --security-opt=no-new-privileges --network=none --user=10001 \
    --pids-limit=512 --memory=2g --memory-swap=2g --cpus=2 --tmpfs=/tmp --tmpfs=/scratch:exec,uid=10001 \
    --volume=/workspace --volume=/cache --pull=never";

/// Runs a local program, which must succeed, and returns its stdout.
pub fn local<'a>(argv: impl IntoIterator<Item = &'a str>) -> Outcome<String> {
    let mut argv = argv.into_iter();
    let output = Command::new(argv.next().ok_or("no program")?).args(argv).stdin(Stdio::null()).output()?;
    if !output.status.success() {
        return Err(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs a command under bubblewrap with every namespace and the fewest mounts.
pub fn bwrap(argv: &[&str]) -> Outcome {
    let bwrap =
        "bwrap --unshare-all --die-with-parent --new-session --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp";
    local(bwrap.split(' ').chain(argv.iter().copied())).map(drop)
}

/// Runs a hardened `docker run --rm`, with the image and its command in `rest`.
pub fn docker_run(rest: &[&str]) -> Outcome<String> {
    local(["docker", "run", "--rm"].into_iter().chain(HARDENED.split_whitespace()).chain(rest.iter().copied()))
}

/// A hardened container that takes commands by the Engine API's exec. It is removed when dropped.
#[derive(Debug)]
pub struct EngineExec {
    docker: Docker,
    container: String,
}

impl EngineExec {
    /// Starts the container.
    pub async fn start(image: &str) -> Outcome<Self> {
        let docker = Docker::connect_with_defaults()?.negotiate_version().await?;
        Ok(Self { docker, container: docker_run(&["--detach", image, "sleep", "3600"])?.trim().to_owned() })
    }

    /// Runs a command, which must succeed: create, start, read the output and ask for the exit code.
    pub async fn run(&self, argv: &[&str], stdin: &[u8], mut sink: impl AsyncWrite + Unpin) -> Outcome {
        let config = ExecConfig {
            cmd: Some(argv.iter().map(|word| word.to_string()).collect()),
            attach_stdin: Some(!stdin.is_empty()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..ExecConfig::default()
        };
        let id = self.docker.create_exec(&self.container, config).await?.id;
        let StartExecResults::Attached { mut output, mut input } = self.docker.start_exec(&id, None).await? else {
            return Err("the exec is not attached".into());
        };
        if !stdin.is_empty() {
            input.write_all(stdin).await?;
            input.shutdown().await?;
        }
        while let Some(chunk) = output.try_next().await? {
            sink.write_all(chunk.as_ref()).await?;
        }
        sink.flush().await?;
        match self.docker.inspect_exec(&id).await?.exit_code {
            Some(0) => Ok(()),
            other => Err(format!("{argv:?} ended with {other:?}").into()),
        }
    }
}

impl Drop for EngineExec {
    fn drop(&mut self) {
        local(["docker", "rm", "--force", "--volumes", &self.container]).ok();
    }
}
