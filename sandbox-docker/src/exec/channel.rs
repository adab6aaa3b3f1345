//! One exec, as the wrapper's [`Channel`].

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::errors::Error as ApiError;
use bollard::exec::ResizeExecOptions;
use bollard::models::ExecConfig;
use bytes::{Buf, Bytes, BytesMut};
use futures::{StreamExt, stream};
use sandbox_core::wrapper::{Channel, Input, Launch, Raw};
use sandbox_core::{Error, ErrorKind, Result, TerminalSize};
use serde_json::json;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::codec::{Decoder, FramedRead};

use super::Engine;
use super::keeper::gone;
use crate::daemon::{Daemon, Upgraded};
use crate::error::{failed, status};

/// A terminal always has keys that detach from it, by default Ctrl-P Ctrl-Q, and the daemon holds back what may be
/// their start. These start with a key that nobody presses.
const DETACH_KEYS: &str = "ctrl-^,ctrl-@,ctrl-],ctrl-^,ctrl-_,ctrl-@,ctrl-],ctrl-_";
/// The daemon writes frames of 32 KiB.
const LARGEST_FRAME: usize = 4 << 20;

pub(super) async fn start(engine: &Engine, launch: Launch) -> Result<Channel> {
    // A task of its own, because a command counts as activity even while nobody reads its output.
    let keeper = engine.keeper.clone();
    let mut silence = JoinSet::new();
    silence.spawn(async move { keeper.keep_active().await });

    let (daemon, terminal) = (engine.daemon.clone(), launch.terminal.is_some());
    let config = ExecConfig {
        attach_stdin: Some(launch.stdin),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(terminal),
        detach_keys: terminal.then(|| DETACH_KEYS.into()),
        env: Some(launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        cmd: Some(launch.argv),
        user: Some(engine.user.to_string()),
        working_dir: Some("/".into()),
        ..ExecConfig::default()
    };
    let created = daemon.api.create_exec(&engine.container, config).await;
    let id = created.map_err(|error| refusal("prepare the command", error))?.id;
    let body = json!({ "Detach": false, "Tty": terminal }).to_string();
    let connection =
        daemon.upgrade(&format!("/exec/{id}/start"), &body).await.map_err(|error| match status(&error) {
            Some(_) => refusal("start the command", error),
            None => lost().with_source(error),
        })?;

    let (reader, writer) = tokio::io::split(connection);
    let exec = Arc::new(Exec { daemon, id, stdin: Mutex::new(writer) });
    let frames = FramedRead::with_capacity(reader, Frames { terminal }, 64 << 10);
    let events = stream::unfold(Some(Output { exec: exec.clone(), frames, silence }), |output| async {
        let mut output = output?;
        let event = output.next().await;
        let more = matches!(event, Ok(Raw::Stdout(_) | Raw::Stderr(_)));
        Some((event, more.then_some(output)))
    });
    Ok(Channel { events: events.boxed(), input: exec })
}

/// The daemon answers 404 for a container that is gone and 409 for one that is not running.
pub(super) fn refusal(action: &str, error: ApiError) -> Error {
    match status(&error) {
        Some(404 | 409) if !error.to_string().contains("paused") => gone().with_source(error),
        _ => failed(action, error),
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Lost, "contact with the sandbox ended in mid-command, so the outcome is unknown")
}

struct Output {
    exec: Arc<Exec>,
    frames: FramedRead<ReadHalf<Upgraded>, Frames>,
    /// One task, which ends if the sandbox stops answering. A set aborts its tasks when it is dropped.
    silence: JoinSet<Error>,
}

impl Output {
    async fn next(&mut self) -> Result<Raw> {
        let read = async {
            match self.frames.next().await {
                Some(Ok(frame)) => Ok(frame),
                // A connection that the daemon closes with input unread is reset.
                Some(Err(error)) if error.kind() != io::ErrorKind::ConnectionReset => Err(lost().with_source(error)),
                _ => self.exec.exit_code().await.map(Raw::End),
            }
        };
        tokio::select! {
            biased;
            event = read => event,
            Some(Ok(cause)) = self.silence.join_next() => Err(lost().with_source(cause)),
        }
    }
}

struct Exec {
    daemon: Daemon,
    id: String,
    stdin: Mutex<WriteHalf<Upgraded>>,
}

impl Exec {
    /// Asked when the stream has ended. If the process goes on running, the stream was cut.
    async fn exit_code(&self) -> Result<i32> {
        for pause in [0, 10, 40, 200, 750, 2000, 7000] {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            let exec = self.daemon.api.inspect_exec(&self.id).await.map_err(|error| lost().with_source(error))?;
            if let (Some(false), Some(code)) = (exec.running, exec.exit_code) {
                return code.try_into().map_err(|_| lost());
            }
        }
        Err(lost())
    }
}

// A write fails only when the connection has ended, and the output says what that means.
#[async_trait]
impl Input for Exec {
    async fn write(&self, data: Bytes) -> Result<()> {
        let mut stdin = self.stdin.lock().await;
        if stdin.write_all(&data).await.is_ok() {
            let _ = stdin.flush().await;
        }
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        let _ = self.stdin.lock().await.shutdown().await;
        Ok(())
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let options = ResizeExecOptions { height: size.rows, width: size.columns };
        let Err(error) = self.daemon.api.resize_exec(&self.id, options).await else { return Ok(()) };
        match self.daemon.api.inspect_exec(&self.id).await {
            Ok(exec) if exec.running == Some(false) => Ok(()),
            _ => Err(refusal("resize the terminal", error)),
        }
    }
}

/// A terminal's bytes come bare. Others come in frames: the stream's number, three zeros and a big-endian length.
struct Frames {
    terminal: bool,
}

impl Decoder for Frames {
    type Item = Raw;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Raw>> {
        if self.terminal {
            return Ok((!buffer.is_empty()).then(|| Raw::Stdout(buffer.split().freeze())));
        }
        let Some(&[stream, _, _, _, a, b, c, d]) = buffer.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > LARGEST_FRAME || !matches!(stream, 1 | 2) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the daemon sent a malformed frame"));
        }
        if buffer.len() < 8 + length {
            buffer.reserve(8 + length - buffer.len());
            return Ok(None);
        }
        buffer.advance(8);
        let payload = buffer.split_to(length).freeze();
        Ok(Some(if stream == 1 { Raw::Stdout(payload) } else { Raw::Stderr(payload) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn decode(wire: &[u8], terminal: bool) -> Vec<Option<Raw>> {
        FramedRead::new(wire, Frames { terminal }).map(Result::ok).collect().await
    }

    #[tokio::test]
    async fn frames_are_split_by_stream_and_a_terminal_has_none() {
        let wire = b"\x01\0\0\0\0\0\0\x02hi\x02\0\0\0\0\0\0\x01!";
        assert_eq!(decode(wire, false).await, [Some(Raw::Stdout("hi".into())), Some(Raw::Stderr("!".into()))]);
        assert_eq!(decode(wire, true).await, [Some(Raw::Stdout(wire[..].into()))]);
    }

    #[tokio::test]
    async fn a_cut_or_absurd_frame_is_an_error() {
        for wire in [&b"\x01\0\0\0\0\0\0\x05hi"[..], b"\x01\0\0\0\xff\xff\xff\xff", b"\x09\0\0\0\0\0\0\0"] {
            assert_eq!(decode(wire, false).await, [None]);
        }
    }
}
