//! Starts `keeper.sh` and talks to it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bollard::models::ContainerCreateBody;
use futures::StreamExt;
use sandbox_core::util::random_hex;
use sandbox_core::wrapper::{SWEEP, compact};
use sandbox_core::{Error, ErrorKind, Result};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::daemon::{Attached, Daemon, Upgraded};
use crate::error::failed;
use crate::record::Record;

/// Longer than the keeper may take over one order. Beyond it, the daemon or the keeper has gone silent.
const ANSWER_LIMIT: Duration = Duration::from_secs(50);
const LONGEST_BEAT: Duration = Duration::from_secs(5);

/// Makes the keeper a container's PID 1. A container that will be `committed` gets nothing in its environment.
pub(crate) fn set_first_process(record: &Record, committed: bool, body: &mut ContainerCreateBody) {
    // An owned container has no idle limit. It ends when the daemon closes its stdin, after its one client.
    let idle = if record.detached { record.idle_limit() } else { Duration::ZERO };
    body.stdin_once = Some(!record.detached);

    let script = format!("{}\n{}", compact(SWEEP), compact(include_str!("keeper.sh")));
    let mut argv = ["/bin/sh", "-c", r#"_sr_run=${3:-$_sr_run}; eval "$_sr_run""#, "keeper"].map(String::from).to_vec();
    argv.extend([idle, record.max_lifetime()].map(|limit| limit.as_millis().div_ceil(1000).to_string()));
    if committed {
        argv.push(script);
    } else {
        // In the argv it would fill every `ps`. The wrapper takes this variable out of a command's environment.
        body.env.get_or_insert_default().push(format!("_sr_run={script}"));
    }
    body.entrypoint = Some(argv);

    // Signalling a process takes its uid. Opening its files in /proc takes its gid as well.
    let other_gid = if record.user.gid == 65533 { 65532 } else { 65533 };
    body.user = Some(format!("{}:{other_gid}", record.user.uid));
}

#[derive(Debug)]
struct Request {
    words: String,
    reply: oneshot::Sender<Result<Answer>>,
}

#[derive(Debug)]
struct Answer {
    status: i32,
    idle_seconds: u64,
}

/// The line to one container's keeper. Dropping it closes the line, which ends an owned container.
#[derive(Debug)]
pub(super) struct Keeper {
    requests: mpsc::UnboundedSender<Request>,
    idle_seconds: AtomicU64,
    task: AbortHandle,
}

impl Keeper {
    pub(super) fn new(daemon: Daemon, container: &str, attached: Option<Upgraded>) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        let task = tokio::spawn(Line { daemon, container: container.to_owned(), queue }.run(attached));
        Self { requests, idle_seconds: AtomicU64::new(0), task: task.abort_handle() }
    }

    /// Gives an order and returns its status. Any order counts as activity.
    pub(super) async fn ask(&self, words: &str) -> Result<i32> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request { words: words.to_owned(), reply }).map_err(|_| gone())?;
        let silent = || Error::new(ErrorKind::Lost, "the sandbox has stopped answering; check the Docker daemon");
        let answer = tokio::time::timeout(ANSWER_LIMIT, answer).await.map_err(|_| silent())?.map_err(|_| gone())??;
        self.idle_seconds.store(answer.idle_seconds, Ordering::Relaxed);
        Ok(answer.status)
    }

    /// Keeps the sandbox active, and returns only when it no longer answers.
    pub(super) async fn keep_active(&self) -> Error {
        loop {
            if let Err(error) = self.ask("touch").await {
                return error;
            }
            let idle = Duration::from_secs(self.idle_seconds.load(Ordering::Relaxed));
            tokio::time::sleep(if idle.is_zero() { LONGEST_BEAT } else { (idle / 4).min(LONGEST_BEAT) }).await;
        }
    }

    pub(super) fn close(&self) {
        self.task.abort();
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.close();
    }
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::SandboxGone, "the sandbox was destroyed or has expired; create a new one")
}

struct Line {
    daemon: Daemon,
    container: String,
    queue: mpsc::UnboundedReceiver<Request>,
}

impl Line {
    async fn run(mut self, attached: Option<Upgraded>) {
        if let Some(attached) = attached {
            self.converse(attached, None).await;
        }
        while let Some(request) = self.queue.recv().await {
            match self.attach().await {
                Ok(attached) => self.converse(attached, Some(request)).await,
                Err(error) => drop(request.reply.send(Err(error))),
            }
        }
    }

    async fn attach(&self) -> Result<Upgraded> {
        // The daemon lets one attach to a stopped container, and then says nothing.
        self.check_running().await?;
        let path = format!("/containers/{}/attach?stream=1&stdin=1&stdout=1&stderr=1", self.container);
        self.daemon.upgrade(&path, "").await.map_err(|error| super::channel::refusal("attach to the sandbox", error))
    }

    async fn check_running(&self) -> Result<()> {
        let found = self.daemon.find::<Value>(&format!("/containers/{}/json", self.container)).await;
        match found.map_err(|error| failed("inspect the sandbox", error))? {
            Some(container) if container["State"]["Running"] == true => Ok(()),
            _ => Err(gone()),
        }
    }

    /// Serves requests until the connection ends. Other processes' answers arrive too, and are passed over.
    async fn converse(&mut self, attached: Upgraded, mut next: Option<Request>) {
        let (reader, mut writer) = tokio::io::split(Attached::new(attached));
        let mut lines = FramedRead::new(reader, LinesCodec::new_with_max_length(256));
        let mut waiting: HashMap<String, oneshot::Sender<_>> = HashMap::new();
        loop {
            if let Some(Request { words, reply }) = next.take() {
                let id = random_hex(6);
                let line = format!("\n{id} {words}\n");
                waiting.retain(|_, reply| !reply.is_closed());
                waiting.insert(id, reply);
                if writer.write_all(line.as_bytes()).await.is_err() || writer.flush().await.is_err() {
                    break;
                }
            }
            tokio::select! {
                request = self.queue.recv() => match request {
                    Some(request) => next = Some(request),
                    None => return,
                },
                line = lines.next() => {
                    let Some(Ok(line)) = line else { break };
                    if let Some((id, answer)) = parse(&line)
                        && let Some(reply) = waiting.remove(id)
                    {
                        let _ = reply.send(Ok(answer));
                    }
                }
            }
        }
        drop((lines, writer));
        // A container's streams close a moment before the daemon knows that it has ended.
        let mut error = Error::new(ErrorKind::Lost, "the connection to the sandbox was cut; try again");
        for pause in [0, 20, 100, 400, 1500, 3000].into_iter().filter(|_| !waiting.is_empty()) {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            if let Err(cause) = self.check_running().await {
                error = cause;
                break;
            }
        }
        for reply in waiting.into_values() {
            let _ = reply.send(Err(error.clone()));
        }
    }
}

fn parse(line: &str) -> Option<(&str, Answer)> {
    let [id, status, idle] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some((id, Answer { status: status.parse().ok()?, idle_seconds: idle.parse().ok()? }))
}
