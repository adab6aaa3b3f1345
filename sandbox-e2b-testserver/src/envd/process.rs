//! The `process.Process` service.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use base64::prelude::*;
use bytes::Bytes;
use futures::{StreamExt, stream};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::rpc::{self, Failure, envelope, event, sparse};
use super::spawn::{self, Channel};
use super::{Envd, User};
use crate::Dialect;
use crate::http::{self, Request, Response, header};

pub(super) type Table = Mutex<Vec<Arc<Process>>>;

#[derive(Debug)]
pub(super) struct Process {
    pid: u32,
    handle: OwnedFd,
    request: Value,
    stdin: Mutex<Option<Channel>>,
    terminal: Mutex<Option<Channel>>,
    audience: Mutex<Audience>,
}

#[derive(Debug, Default)]
struct Audience {
    streams: Vec<mpsc::Sender<Bytes>>,
    /// The last event, once there is one.
    end: Option<Bytes>,
}

impl Process {
    fn running(&self) -> bool {
        self.audience.lock().unwrap().end.is_none()
    }

    fn attach(&self) -> mpsc::Receiver<Bytes> {
        let (sender, receiver) = mpsc::channel(4);
        sender.try_send(event(&json!({"start": {"pid": self.pid}}))).unwrap();
        let mut audience = self.audience.lock().unwrap();
        match &audience.end {
            Some(end) => sender.try_send(end.clone()).unwrap(),
            None => audience.streams.push(sender),
        }
        receiver
    }

    /// Output is lost while nobody is attached, and a slow reader stalls the process.
    async fn relay(&self, name: &str, output: Channel) {
        let mut buffer = vec![0; if name == "pty" { 16 << 10 } else { 32 << 10 }];
        while let length @ 1.. = output.read(&mut buffer).await {
            let streams = self.audience.lock().unwrap().streams.clone();
            let data = BASE64_STANDARD.encode(&buffer[..length]);
            let frame = envelope(0, &format!(r#"{{"event":{{"data":{{"{name}":"{data}"}}}}}}"#));
            for stream in streams {
                let _ = stream.send(frame.clone()).await;
            }
        }
    }

    async fn finish(&self, status: ExitStatus) {
        let text = match (status.code(), status.signal()) {
            (Some(code), _) => format!("exit status {code}"),
            (_, signal) => format!("signal: {}", signal_name(signal.unwrap_or(0))),
        };
        let (code, error) = (status.code().unwrap_or(-1), (!status.success()).then_some(&text));
        let end = sparse(json!({"exitCode": code, "exited": code >= 0, "status": text, "error": error}));
        let end = event(&json!({"end": end}));
        self.stdin.lock().unwrap().take();
        self.terminal.lock().unwrap().take();
        let audience = Audience { streams: Vec::new(), end: Some(end.clone()) };
        let audience = std::mem::replace(&mut *self.audience.lock().unwrap(), audience);
        for stream in audience.streams {
            let _ = stream.send(end.clone()).await;
        }
    }
}

/// Go's names.
fn signal_name(signal: i32) -> String {
    let names = "hangup,interrupt,quit,illegal instruction,trace/breakpoint trap,aborted,bus error,\
                 floating point exception,killed,user defined signal 1,segmentation fault,user defined signal 2,\
                 broken pipe,alarm clock,terminated";
    names.split(',').nth((signal - 1) as usize).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

fn start(
    envd: &Arc<Envd>,
    user: &User,
    request: Value,
    deadline: Option<Instant>,
) -> Result<mpsc::Receiver<Bytes>, Failure> {
    let directory = user.resolve(request["process"]["cwd"].as_str().unwrap_or(""));
    if !directory.exists() {
        return Err(Failure::invalid(format!("cwd '{}' does not exist", directory.display())));
    }
    let failed = |error: io::Error| Failure::invalid(format!("error starting process: {error}"));
    let mut started = spawn::start(envd, user, &request).map_err(failed)?;
    let outer = started.child.id().and_then(|pid| Pid::from_raw(pid as i32)).expect("the child is not reaped yet");
    let process = Arc::new(Process {
        pid: started.pid,
        handle: pidfd_open(outer, PidfdFlags::empty()).map_err(|error| failed(error.into()))?,
        request,
        stdin: Mutex::new(started.stdin),
        terminal: Mutex::new(started.terminal),
        audience: Mutex::default(),
    });
    let events = process.attach();
    envd.processes.lock().unwrap().push(process.clone());
    if let Some(deadline) = deadline {
        let process = process.clone();
        tokio::spawn(async move {
            sleep_until(deadline).await;
            pidfd_send_signal(&process.handle, Signal::KILL)
        });
    }
    let envd = envd.clone();
    tokio::spawn(async move {
        // The end waits for the pipes too, so a background child holds the stream open.
        let relays = started.outputs.into_iter().map(|(name, output)| process.relay(name, output));
        let (status, _) = tokio::join!(started.child.wait(), futures::future::join_all(relays));
        process.finish(status.expect("the child is ours")).await;
        if envd.setup.dialect == Dialect::E2b {
            sleep(Duration::from_secs(30)).await;
        }
        envd.processes.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &process));
    });
    Ok(events)
}

fn select(envd: &Envd, request: &Value, ended_too: bool) -> Result<Arc<Process>, Failure> {
    let table = envd.processes.lock().unwrap();
    let mut candidates = table.iter().filter(|process| ended_too || process.running());
    let (found, name) = match request["process"]["tag"].as_str() {
        // The search gives up at the first tagged process that does not match.
        Some(tag) => {
            let first = candidates.find(|process| process.request["tag"].is_string());
            (first.filter(|process| process.request["tag"] == tag), format!("tag {tag}"))
        }
        None => {
            let pid = &request["process"]["pid"];
            (candidates.rfind(|process| *pid == process.pid), format!("pid {pid}"))
        }
    };
    found.cloned().ok_or_else(|| Failure("not_found", format!("process with {name} not found")))
}

/// Start and Connect.
pub(super) async fn stream(envd: Arc<Envd>, method: &str, user: User, request: Request) -> Response {
    const TYPE: &str = "application/connect+json";
    if header(request.headers(), "content-type") != TYPE {
        return http::empty(415);
    }
    let interval: i64 = header(request.headers(), "keepalive-ping-interval").parse().unwrap_or(90);
    if interval <= 0 {
        envd.crash.cancel();
        return std::future::pending().await;
    }
    let limit = header(request.headers(), "connect-timeout-ms").parse().ok();
    let deadline = limit.map(|limit| Instant::now() + Duration::from_millis(limit));
    let events = rpc::enveloped(request).await.and_then(|request| match method {
        "Start" => start(&envd, &user, request, deadline),
        _ => Ok(select(&envd, &request, envd.setup.dialect == Dialect::E2b)?.attach()),
    });
    let events = match events {
        Ok(events) => events,
        Err(failure) => return http::typed(200, TYPE, failure.envelope()),
    };
    let frames = stream::unfold(Some(events), move |events| async move {
        let mut events = events?;
        let frame = tokio::select! {
            biased;
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                return Some((Failure("deadline_exceeded", "context deadline exceeded".into()).envelope(), None));
            }
            frame = events.recv() => frame,
            () = sleep(Duration::from_secs(interval as u64)) => Some(event(&json!({"keepalive": {}}))),
        };
        Some(frame.map_or_else(|| (envelope(2, "{}"), None), |frame| (frame, Some(events))))
    });
    http::typed(200, TYPE, Body::from_stream(frames.map(io::Result::Ok)))
}

/// The unary methods.
pub(super) async fn call(envd: &Envd, method: &str, request: &Value) -> Result<Value, Failure> {
    if method == "List" {
        let describe = |process: &Arc<Process>| {
            let config = sparse(process.request["process"].clone());
            sparse(json!({"config": config, "pid": process.pid, "tag": process.request["tag"]}))
        };
        let table = envd.processes.lock().unwrap();
        let processes: Vec<_> = table.iter().filter(|process| process.running()).map(describe).collect();
        return Ok(sparse(json!({"processes": processes})));
    }
    let process = select(envd, request, false)?;
    let terminal = process.terminal.lock().unwrap().clone();
    match method {
        "SendInput" => {
            let (name, channel, absent) = match request["input"].get("pty") {
                Some(_) => ("pty", terminal, "tty not assigned to process"),
                None => ("stdin", process.stdin.lock().unwrap().clone(), "stdin not enabled or closed"),
            };
            let failed =
                |cause: &dyn std::fmt::Display| Failure("internal", format!("error writing to {name}: {cause}"));
            let bytes =
                BASE64_STANDARD.decode(request["input"][name].as_str().unwrap_or("")).map_err(Failure::invalid)?;
            channel.ok_or_else(|| failed(&absent))?.write(&bytes).await.map_err(|error| failed(&error))?;
        }
        "CloseStdin" if terminal.is_some() => {
            let message = "error closing stdin: cannot close stdin for PTY process \u{2014} send Ctrl+D (0x04) instead";
            return Err(Failure("unknown", message.into()));
        }
        "CloseStdin" => drop(process.stdin.lock().unwrap().take()),
        "SendSignal" => {
            let signal = match &request["signal"] {
                signal if signal == "SIGNAL_SIGKILL" || signal == 9 => Signal::KILL,
                signal if signal == "SIGNAL_SIGTERM" || signal == 15 => Signal::TERM,
                signal => return Err(Failure("unimplemented", format!("invalid signal: {signal}"))),
            };
            pidfd_send_signal(&process.handle, signal)
                .map_err(|_| Failure("internal", "error sending signal: os: process already finished".into()))?;
        }
        "Update" => {
            let resized = terminal.ok_or_else(|| io::Error::other("tty not assigned to process"));
            resized
                .and_then(|terminal| terminal.resize(&request["pty"]))
                .map_err(|error| Failure("internal", format!("error resizing tty: {error}")))?;
        }
        _ => return Err(Failure("unimplemented", format!("{method} is not implemented"))),
    }
    Ok(json!({}))
}
