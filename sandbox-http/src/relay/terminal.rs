//! A shell in a session's sandbox, over a WebSocket. Binary frames are the terminal's bytes and text frames are JSON.

use std::convert::Infallible;
use std::num::NonZeroU16;
use std::time::Duration;

use axum::extract::ws::Message;
use sandbox_core::util::sha256_hex;
use sandbox_core::{
    Capability, Command, Error, ErrorKind, Event, Process, ProcessHandle, Sandbox, Signal, TerminalSize,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::link::{End, Link};

const SHELL: &str = "command -v bash >/dev/null && exec bash -i; exec sh -i";
/// How long the way back to a shell is remembered.
const REMEMBERED: Duration = Duration::from_hours(24);
const HANG_UP_GRACE: Duration = Duration::from_secs(30);
/// Cuts that come closer together than this count against `MAX_CUTS`.
const STEADY: Duration = Duration::from_secs(30);
const MAX_CUTS: u32 = 3;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    Input { data: String },
    Resize { cols: NonZeroU16, rows: NonZeroU16 },
}

fn text(value: &Value) -> Message {
    Message::Text(value.to_string().into())
}

pub(super) async fn serve(link: Link, size: TerminalSize) {
    let (end, shell) = match Shell::open(&link, size).await {
        Ok((mut shell, reattached)) => {
            let sandbox = shell.sandbox.clone();
            let end = tokio::select! {
                Err(end) = shell.relay(&link, reattached) => end,
                end = link.watch(&sandbox) => end,
            };
            (link.explain(&sandbox, end).await, Some(shell))
        }
        Err(end) => (end, None),
    };
    let (_, reason, message) = end.describe();
    let last = match end {
        End::Exited(termination) => json!({ "type": "exit", "code": termination.shell_status() }),
        _ => json!({ "type": "error", "reason": reason, "message": message }),
    };
    let leave = async {
        if let Some(shell) = shell {
            shell.leave(&end).await;
        }
    };
    tokio::join!(link.close(&end, Some(text(&last))), leave);
}

struct Shell {
    sandbox: Sandbox,
    process: Process,
}

impl Shell {
    /// Goes back to the caller's shell where the backend kept one, and otherwise starts one. The flag says which.
    async fn open(link: &Link, size: TerminalSize) -> Result<(Self, bool), End> {
        let (sandbox, store) = (link.sandbox().await?, link.store());
        let name = format!("terminal:v1:{}", sha256_hex(json!([sandbox.id(), link.caller.name()]).to_string()));
        let kept = if sandbox.capabilities().contains(Capability::Reattach) { store.get(&name).await? } else { None };
        if let Some(key) = &kept {
            match sandbox.reattach(key).await {
                Ok(process) => {
                    process.resize(size).await.ok();
                    return Ok((Self { sandbox, process }, true));
                }
                // The shell may well be alive, and a second one would strand it.
                Err(error) if is_passing(&error) => return Err(error.into()),
                Err(_) => {}
            }
        }
        let process = sandbox.spawn(Command::new(["/bin/sh", "-c", SHELL]).terminal(size).no_timeout()).await?;
        if let Some(key) = process.reattach_key() {
            store.put_if(&name, kept.as_deref(), &key, REMEMBERED).await?;
        }
        Ok((Self { sandbox, process }, false))
    }

    /// Relays until the end, and attaches again where it is the provider's stream that was cut.
    async fn relay(&mut self, link: &Link, reattached: bool) -> Result<Infallible, End> {
        link.send(text(&json!({ "type": "ready", "reattached": reattached }))).await?;
        let mut cuts = 0;
        loop {
            let (handle, attached) = (self.process.handle(), Instant::now());
            let Err(end) = tokio::select! {
                ended = pass_output(link, &mut self.process) => ended,
                ended = pass_input(link, &handle) => ended,
            };
            cuts = if attached.elapsed() > STEADY { 1 } else { cuts + 1 };
            let (End::Failed(error), Some(key)) = (&end, self.process.reattach_key()) else { return Err(end) };
            if !is_passing(error) || cuts > MAX_CUTS {
                return Err(end);
            }
            sleep(Duration::from_millis(200) * cuts).await;
            let again = self.sandbox.reattach(&key).await?;
            std::mem::replace(&mut self.process, again).release();
        }
    }

    /// Leaves the shell for the next connection where the backend can find it again, and otherwise hangs it up.
    async fn leave(mut self, end: &End) {
        if self.process.reattach_key().is_some() && !matches!(end, End::Revoked) {
            return self.process.release();
        }
        // Dropping a running process would end its whole tree, `nohup` jobs included. These signals reach only the
        // shell, which passes the hang-up on to its jobs as it would at any terminal.
        for signal in [Signal::Hangup, Signal::Kill] {
            let ended = async {
                self.process.signal(signal).await.ok();
                while let Ok(Some(_)) = self.process.next().await {}
            };
            if timeout(HANG_UP_GRACE, ended).await.is_ok() {
                return;
            }
        }
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Lost | ErrorKind::Unavailable | ErrorKind::Busy)
}

async fn pass_output(link: &Link, process: &mut Process) -> Result<Infallible, End> {
    loop {
        match process.next().await? {
            Some(Event::Stdout(bytes) | Event::Stderr(bytes)) => {
                link.touch();
                link.send(Message::Binary(bytes)).await?;
            }
            Some(Event::Ended(termination, _)) => return Err(End::Exited(termination)),
            Some(_) => {}
            None => return Err(End::Left),
        }
    }
}

async fn pass_input(link: &Link, process: &ProcessHandle) -> Result<Infallible, End> {
    loop {
        let keys = match link.receive().await? {
            Message::Text(text) => match serde_json::from_str(&text).map_err(|_| End::BadFrame)? {
                Request::Input { data } => data.into(),
                Request::Resize { cols, rows } => {
                    match process.resize(TerminalSize { columns: cols.get(), rows: rows.get() }).await {
                        Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error.into()),
                        _ => continue,
                    }
                }
            },
            frame => frame.into_data(),
        };
        link.touch();
        process.write(keys).await?;
    }
}
