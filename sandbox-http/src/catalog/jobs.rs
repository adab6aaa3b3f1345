//! Builds and pulls, which run in tasks of their own so that they outlive the request that began them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::stream;
use sandbox_core::catalog::Profile;
use sandbox_core::util::lock;
use sandbox_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::refusal::Refusal;

const MAX_LOG: usize = 1 << 20;
const MAX_LINE: usize = 8 << 10;
/// How many jobs are remembered, so that a finished one's log can still be read.
const KEPT: usize = 64;
/// A build can be silent for longer than an ingress waits, so an empty line is sent this often.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// The newest lines of a job's output, already encoded.
#[derive(Debug, Default)]
struct Log {
    lines: VecDeque<String>,
    bytes: usize,
    dropped: usize,
    finished: bool,
    /// The failure of a job that wrote nothing.
    refusal: Option<Refusal>,
}

impl Log {
    fn push(&mut self, step: &Value) {
        let line = format!("{step}\n");
        self.bytes += line.len();
        self.lines.push_back(line);
        while self.bytes > MAX_LOG && self.lines.len() > 1 {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.len());
            self.dropped += 1;
        }
    }

    fn finish(&mut self, outcome: Result<Profile, Refusal>) {
        self.refusal = outcome.as_ref().err().filter(|_| self.lines.is_empty()).cloned();
        self.push(&match outcome {
            Ok(profile) => json!({ "type": "done", "image": profile.image }),
            Err(refusal) => json!({ "type": "failed", "error": refusal }),
        });
        self.finished = true;
    }

    /// What a reader has not seen yet, at most 64 KiB and a line of it.
    fn read(&self, cursor: &mut usize) -> String {
        let mut text = String::new();
        if *cursor < self.dropped {
            let note = format!("… {} lines are no longer kept", self.dropped - *cursor);
            text = format!("{}\n", json!({ "type": "log", "text": note }));
            *cursor = self.dropped;
        }
        for line in self.lines.range(*cursor - self.dropped..) {
            if text.len() > 64 << 10 {
                break;
            }
            text.push_str(line);
            *cursor += 1;
        }
        text
    }
}

/// Where a job writes its progress.
#[derive(Clone, Debug)]
pub(super) struct Reporter(watch::Sender<Log>);

impl Reporter {
    pub(super) fn line(&self, text: &str) {
        let text = &text[..text.floor_char_boundary(MAX_LINE)];
        self.0.send_modify(|log| log.push(&json!({ "type": "log", "text": text })));
    }
}

#[derive(Debug)]
struct Job {
    profile: String,
    log: watch::Receiver<Log>,
    task: AbortHandle,
}

impl Job {
    fn is_running(&self) -> bool {
        !self.log.borrow().finished
    }
}

#[derive(Debug)]
pub(super) struct Jobs {
    limit: usize,
    jobs: Mutex<Vec<Job>>,
}

impl Jobs {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, jobs: Mutex::default() }
    }

    pub(super) fn start<F>(&self, profile: &str, work: impl FnOnce(Reporter) -> F) -> Result<Started, Refusal>
    where
        F: Future<Output = Result<Profile>> + Send + 'static,
    {
        let mut jobs = lock(&self.jobs);
        if jobs.iter().any(|job| job.profile == profile && job.is_running()) {
            let message = "this profile is being built or pulled already; GET its `build` to follow the log";
            return Err(Refusal::new(StatusCode::CONFLICT, "already_running", message));
        }
        if jobs.iter().filter(|job| job.is_running()).count() >= self.limit {
            let message = format!("{} builds or pulls are running, which is the limit; try again later", self.limit);
            return Err(Error::new(ErrorKind::Busy, message).into());
        }
        jobs.retain(|job| job.profile != profile);
        if let Some(oldest) = jobs.iter().position(|job| !job.is_running()).filter(|_| jobs.len() >= KEPT) {
            jobs.remove(oldest);
        }

        let (sender, log) = watch::channel(Log::default());
        let task = tokio::spawn(work(Reporter(sender.clone())));
        jobs.push(Job { profile: profile.to_owned(), log: log.clone(), task: task.abort_handle() });
        // A second task writes the last line, so that there is one even if the first is stopped or panics.
        tokio::spawn(async move {
            let outcome = match task.await {
                Ok(ended) => ended.map_err(Refusal::from),
                Err(end) if end.is_cancelled() => {
                    Err(Refusal::new(StatusCode::CONFLICT, "cancelled", "it was stopped"))
                }
                Err(end) => Err(Error::new(ErrorKind::Other, end.to_string()).into()),
            };
            sender.send_modify(|log| log.finish(outcome));
        });
        Ok(Started(log))
    }

    /// The profiles that are being built or pulled.
    pub(super) fn running(&self) -> Vec<String> {
        lock(&self.jobs).iter().filter(|job| job.is_running()).map(|job| job.profile.clone()).collect()
    }

    /// The log of the profile's running or latest job.
    pub(super) fn follow(&self, profile: &str) -> Option<Response> {
        lock(&self.jobs).iter().find(|job| job.profile == profile).map(|job| respond(job.log.clone()))
    }

    /// Stops the profile's job and waits for its end. The result says whether one was running.
    pub(super) async fn stop(&self, profile: &str) -> bool {
        let running = lock(&self.jobs).iter().find(|job| job.profile == profile && job.is_running()).map(|job| {
            job.task.abort();
            job.log.clone()
        });
        let Some(mut log) = running else { return false };
        log.wait_for(|log| log.finished).await.ok();
        true
    }

    /// Stops and forgets the job of a profile that is gone, so that a new one of that id starts clean.
    pub(super) async fn forget(&self, profile: &str) {
        self.stop(profile).await;
        lock(&self.jobs).retain(|job| job.profile != profile || job.is_running());
    }
}

/// A job that has just been started.
pub(super) struct Started(watch::Receiver<Log>);

impl Started {
    /// Waits for the first line, so that a job which the catalogue refuses gets an HTTP status of its own.
    pub(super) async fn answer(mut self) -> Result<Response, Refusal> {
        tokio::time::timeout(HEARTBEAT, self.0.wait_for(|log| !log.lines.is_empty())).await.ok();
        let refusal = self.0.borrow().refusal.clone();
        refusal.map_or_else(|| Ok(respond(self.0)), Err)
    }
}

/// A reader keeps only a cursor, so a slow one holds back neither the job nor memory.
fn respond(log: watch::Receiver<Log>) -> Response {
    let chunks = stream::unfold((log, 0), |(mut log, mut cursor)| async move {
        loop {
            let (mut text, finished) = {
                let log = log.borrow_and_update();
                (log.read(&mut cursor), log.finished)
            };
            if text.is_empty() {
                if finished {
                    return None;
                }
                match tokio::time::timeout(HEARTBEAT, log.changed()).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(_)) => return None,
                    Err(_) => text.push('\n'),
                }
            }
            return Some((Ok::<_, Infallible>(Bytes::from(text)), (log, cursor)));
        }
    });
    // The second header keeps nginx from holding the lines back.
    let headers = [(header::CONTENT_TYPE.as_str(), "application/x-ndjson"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(chunks)).into_response()
}
