//! Commands that run on while their caller does other things.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::command::Input;
use crate::util::lock;
use crate::{Command, Error, ErrorKind, Event, Process, ProcessHandle, Report, Result, Sandbox, Size, Termination};

const MOST_RUNNING: usize = 32;
const MOST_ENDED: usize = 32;
const KEPT_OUTPUT: usize = 1 << 20;
/// How long input waits for a process that does not read.
const WRITE_LIMIT: Duration = Duration::from_secs(30);

/// The background processes of one sandbox: servers, watchers, programs that take input.
///
/// Up to 32 run at once. The last 1 MiB of each one's output is kept, stdout and stderr together in the order of their
/// arrival, and the last 32 that ended stay readable. Clones share them, and dropping the last ends them all.
///
/// ```no_run
/// # use std::time::Duration;
/// # use sandbox_core::{Command, Result, Sandbox, Size, agent::Background};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let background = Background::new(&sandbox);
/// let id = background.start("server", Command::shell("python3 -m http.server")).await?;
/// let first = background.read(id, 0, Size::kib(16), Duration::from_secs(5)).await?;
/// let next = background.read(id, first.cursor, Size::kib(16), Duration::ZERO).await?;
/// background.stop(id).await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Background {
    sandbox: Sandbox,
    jobs: Arc<Mutex<BTreeMap<u64, Job>>>,
    room: Arc<Semaphore>,
}

#[derive(Debug)]
struct Job {
    name: String,
    handle: ProcessHandle,
    log: watch::Receiver<Log>,
}

#[derive(Debug, Default)]
struct Log {
    kept: VecDeque<u8>,
    /// The cursor of the first byte that is kept.
    start: u64,
    end: Option<Result<(Termination, Report)>>,
}

/// One background process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackgroundInfo {
    /// Its number, counted from 1 and never used again.
    pub id: u64,
    /// The name that it was started with.
    pub name: String,
    /// Whether it still runs.
    pub running: bool,
    /// What ended it: `None` while it runs, or if its sandbox was lost.
    pub termination: Option<Termination>,
}

/// A piece of a background process's output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackgroundOutput {
    /// The bytes. A limit never cuts a UTF-8 character.
    pub bytes: Vec<u8>,
    /// How many bytes before them were dropped unread.
    pub missed: u64,
    /// Where to read next.
    pub cursor: u64,
    /// How many bytes wait beyond the cursor.
    pub remaining: u64,
    /// How the process ended, if it has.
    pub end: Option<(Termination, Report)>,
}

impl Log {
    fn total(&self) -> u64 {
        self.start + self.kept.len() as u64
    }

    fn push(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
        let excess = self.kept.len().saturating_sub(KEPT_OUTPUT);
        self.kept.drain(..excess);
        self.start += excess as u64;
    }

    fn read(&self, cursor: u64, limit: Size) -> Result<BackgroundOutput> {
        let from = (cursor.clamp(self.start, self.total()) - self.start) as usize;
        let most = from + limit.as_bytes().max(4).min((self.kept.len() - from) as u64) as usize;
        let starts_character = |at: &usize| self.kept.get(*at).is_none_or(|byte| byte & 0xC0 != 0x80);
        let to = (from + 1..=most).rev().take(4).find(starts_character).unwrap_or(most);
        let end = match &self.end {
            // What was written before the sandbox was lost can still be read.
            Some(Err(_)) if to > from => None,
            end => end.clone().transpose()?,
        };
        Ok(BackgroundOutput {
            bytes: self.kept.range(from..to).copied().collect(),
            missed: self.start.saturating_sub(cursor),
            cursor: self.start + to as u64,
            remaining: (self.kept.len() - to) as u64,
            end,
        })
    }
}

impl Background {
    /// No processes yet.
    pub fn new(sandbox: &Sandbox) -> Self {
        Self { sandbox: sandbox.clone(), jobs: Arc::default(), room: Arc::new(Semaphore::new(MOST_RUNNING)) }
    }

    /// Starts a command and returns its id. It has no deadline, and its stdin is open unless it was given input.
    pub async fn start(&self, name: impl Into<String>, mut command: Command) -> Result<u64> {
        let place = self.room.clone().try_acquire_owned().map_err(|_| {
            Error::new(ErrorKind::Busy, format!("{MOST_RUNNING} background processes are running; stop one first"))
        })?;
        if matches!(command.input, Input::Null) {
            command = command.stdin_piped();
        }
        let process = self.sandbox.spawn(command.no_timeout()).await?;
        let (handle, (writer, log)) = (process.handle(), watch::channel(Log::default()));
        tokio::spawn(async move {
            let end = tokio::select! {
                end = record(process, &writer) => end,
                () = writer.closed() => return,
            };
            drop(place);
            writer.send_modify(|log| log.end = Some(end));
        });

        let mut jobs = lock(&self.jobs);
        let id = jobs.last_key_value().map_or(1, |(last, _)| last + 1);
        jobs.insert(id, Job { name: name.into(), handle, log });
        let ended: Vec<_> = jobs.iter().filter(|(_, job)| job.log.borrow().end.is_some()).map(|(id, _)| *id).collect();
        for forgotten in ended.iter().rev().skip(MOST_ENDED) {
            jobs.remove(forgotten);
        }
        Ok(id)
    }

    /// The processes, in the order in which they were started.
    pub fn list(&self) -> Vec<BackgroundInfo> {
        let info = |(id, job): (&u64, &Job)| {
            let end = &job.log.borrow().end;
            let termination = end.as_ref().and_then(|end| Some(end.as_ref().ok()?.0));
            BackgroundInfo { id: *id, name: job.name.clone(), running: end.is_none(), termination }
        };
        lock(&self.jobs).iter().map(info).collect()
    }

    /// Returns up to `limit` of the output from `cursor` on. If there is none yet, it waits up to `wait` for some.
    pub async fn read(&self, id: u64, cursor: u64, limit: Size, wait: Duration) -> Result<BackgroundOutput> {
        let (_, mut log) = self.job(id)?;
        let cursor = cursor.min(log.borrow().total());
        let _ = timeout(wait, log.wait_for(|log| log.total() > cursor || log.end.is_some())).await;
        log.borrow().read(cursor, limit)
    }

    /// Writes to the process's stdin. It fails if the process leaves that unread for 30 seconds.
    pub async fn write(&self, id: u64, input: impl AsRef<[u8]>) -> Result<()> {
        let (handle, log) = self.job(id)?;
        if log.borrow().end.is_some() {
            return Err(Error::new(ErrorKind::Conflict, format!("process {id} has ended, so it takes no input")));
        }
        timeout(WRITE_LIMIT, handle.write(input)).await.unwrap_or_else(|_| {
            let message = format!("process {id} is not reading its input, and may have got only part of this");
            Err(Error::new(ErrorKind::DeadlineExceeded, message))
        })
    }

    /// Closes the process's stdin.
    pub async fn close_stdin(&self, id: u64) -> Result<()> {
        self.job(id)?.0.close_stdin().await
    }

    /// Ends the process's whole tree and waits until it is gone. Its output stays readable.
    pub async fn stop(&self, id: u64) -> Result<()> {
        let (handle, mut log) = self.job(id)?;
        handle.kill().await?;
        let _ = log.wait_for(|log| log.end.is_some()).await;
        Ok(())
    }

    fn job(&self, id: u64) -> Result<(ProcessHandle, watch::Receiver<Log>)> {
        let job = lock(&self.jobs).get(&id).map(|job| (job.handle.clone(), job.log.clone()));
        job.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no process {id}; list them to see their ids"))
        })
    }
}

async fn record(mut process: Process, log: &watch::Sender<Log>) -> Result<(Termination, Report)> {
    loop {
        match process.next().await? {
            Some(Event::Stdout(bytes) | Event::Stderr(bytes)) => log.send_modify(|log| log.push(&bytes)),
            Some(Event::Ended(termination, report)) => return Ok((termination, *report)),
            None => return Err(Error::new(ErrorKind::Lost, "the process's end was not reported")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_in_pieces_gives_every_character_whole() {
        let text = "aé€🦀".repeat(20);
        let mut log = Log::default();
        log.push(text.as_bytes());
        for limit in 0..20 {
            let (mut seen, mut cursor) = (String::new(), 0);
            while cursor < log.total() {
                let piece = log.read(cursor, Size::bytes(limit)).unwrap();
                seen += str::from_utf8(&piece.bytes).unwrap();
                cursor = piece.cursor;
            }
            assert_eq!(seen, text);
        }
    }

    #[test]
    fn old_output_is_dropped_and_counted() {
        let mut log = Log::default();
        log.push(&vec![0x80; KEPT_OUTPUT + 10]);
        let piece = log.read(3, Size::bytes(5)).unwrap();
        assert_eq!((piece.missed, piece.cursor, piece.remaining), (7, 15, KEPT_OUTPUT as u64 - 5));
        assert_eq!(log.read(u64::MAX, Size::bytes(u64::MAX)).unwrap().cursor, log.total());
    }
}
