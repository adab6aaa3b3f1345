//! The workers: keeping one ready, handing them jobs, and coping with their deaths.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::channel::Key;
use super::{Event, Guest, Watches};
use crate::buffer::Buffer;
use crate::sys::{self, POLLIN, POLLOUT, Pid};
use crate::wire::{self, Message};
use crate::worker::{self, SharedProgress};

/// Idle workers count against the pids limit, so a burst leaves only this many, and only for a while.
const MOST_IDLE: usize = 8;
const SURPLUS_LINGERS: Duration = Duration::from_secs(2);
/// A spare is forked only once the last job has run this long, to keep the fork out of short commands' way.
const SPARE_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    Idle,
    /// Lasts until the command's whole tree has ended, which may be long after its channel has.
    Command(Key),
    File(Key),
    /// Told to exit.
    Retired,
}

pub(super) struct Worker {
    pub(super) pid: Pid,
    pub(super) work: Work,
    pub(super) progress: SharedProgress,
    pub(super) outgoing: Buffer,
    incoming: Buffer,
    socket: Option<UnixStream>,
}

impl Worker {
    fn retire(&mut self) {
        sys::kill(self.pid, sys::SIGKILL);
        (self.work, self.socket) = (Work::Retired, None);
    }
}

pub(super) struct Pool {
    pub(super) workers: Vec<Worker>,
    /// When to fork a spare, if none is idle then.
    spare_at: Option<Instant>,
    last_job: Instant,
}

impl Pool {
    pub(super) fn new(now: Instant) -> Self {
        Self { workers: Vec::new(), spare_at: Some(now), last_job: now }
    }

    pub(super) fn find(&self, pid: Pid) -> Option<&Worker> {
        self.workers.iter().find(|worker| worker.pid == pid)
    }

    pub(super) fn is_worker(&self, pid: Pid) -> bool {
        self.find(pid).is_some()
    }

    pub(super) fn serves(&self, key: Key) -> bool {
        self.workers.iter().any(|worker| matches!(worker.work, Work::Command(it) | Work::File(it) if it == key))
    }

    pub(super) fn doing(&mut self, work: Work) -> Option<&mut Worker> {
        self.workers.iter_mut().find(|worker| worker.work == work)
    }

    fn idle(&self) -> usize {
        self.workers.iter().filter(|worker| worker.work == Work::Idle).count()
    }
}

impl Guest {
    fn fork_worker(&mut self) -> io::Result<()> {
        let (socket, theirs) = UnixStream::pair()?;
        let progress = SharedProgress::new()?;
        let pid = self.oom.fork_victim()?;
        if pid == 0 {
            worker::run(&theirs, &progress, &self.base);
        }
        progress.stop_sharing();
        sys::set_nonblocking(&socket);
        let (outgoing, incoming) = Default::default();
        self.pool.workers.push(Worker { pid, work: Work::Idle, progress, outgoing, incoming, socket: Some(socket) });
        Ok(())
    }

    /// Gives an idle or new worker the frames of a job, and the descriptors that go with them.
    pub(super) fn assign(&mut self, work: Work, frames: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
        self.pool.last_job = self.now;
        self.pool.spare_at = Some(self.now + SPARE_DELAY);
        loop {
            let fresh = self.pool.idle() == 0;
            if fresh {
                self.fork_worker()?;
            }
            let Some(worker) = self.pool.doing(Work::Idle) else { continue };
            worker.progress.pid.store(0, SeqCst);
            worker.progress.taken.store(false, SeqCst);
            match worker.socket.as_ref().map(|socket| sys::send_with(socket, frames, descriptors)) {
                Some(Ok(sent)) => {
                    worker.outgoing.tail().extend_from_slice(&frames[sent..]);
                    worker.work = work;
                    return Ok(());
                }
                Some(Err(error)) if fresh => return Err(error),
                _ => worker.retire(),
            }
        }
    }

    /// Keeps exactly one worker idle in the long run, and returns when to come back.
    pub(super) fn tend_pool(&mut self) -> Option<Instant> {
        let surplus_ends = self.pool.last_job + SURPLUS_LINGERS;
        match self.pool.idle() {
            0 if self.pool.spare_at.is_some_and(|time| time <= self.now) => {
                // If the pids table is full, the next job or exit brings another try.
                self.pool.spare_at = None;
                let _ = self.fork_worker();
                None
            }
            0 => self.pool.spare_at,
            1 => None,
            _ if surplus_ends > self.now => Some(surplus_ends),
            _ => {
                self.pool
                    .workers
                    .iter_mut()
                    .filter(|worker| worker.work == Work::Idle)
                    .skip(1)
                    .for_each(Worker::retire);
                None
            }
        }
    }

    pub(super) fn watch_workers(&self, watches: &mut Watches) {
        for worker in &self.pool.workers {
            let Some(socket) = &worker.socket else { continue };
            match worker.work {
                Work::Command(_) => watches.add(socket, POLLIN, Event::Worker(worker.pid)),
                Work::File(key) if self.has_room(key) => watches.add(socket, POLLIN, Event::Worker(worker.pid)),
                _ => {}
            }
            if !worker.outgoing.is_empty() {
                watches.add(socket, POLLOUT, Event::Writable);
            }
        }
    }

    pub(super) fn flush_workers(&mut self) {
        for worker in &mut self.pool.workers {
            if worker.socket.as_ref().is_some_and(|socket| worker.outgoing.flush(socket).is_err()) {
                worker.outgoing = Buffer::default();
            }
        }
    }

    /// Handles what a worker has sent. Returns whether there was anything.
    pub(super) fn read_worker(&mut self, pid: Pid) -> bool {
        let Some(index) = self.pool.workers.iter().position(|worker| worker.pid == pid) else { return false };
        let worker = &mut self.pool.workers[index];
        let mut incoming = std::mem::take(&mut worker.incoming);
        let before = incoming.pending().len();
        if worker.socket.as_ref().is_some_and(|socket| !incoming.fill(socket)) {
            // Its job is settled when it is reaped.
            worker.socket = None;
        }
        let progressed = incoming.pending().len() > before;
        while let Ok(Some(frame)) = incoming.frame() {
            match (wire::decode(frame), self.pool.workers[index].work) {
                (Ok((_, Message::Close)), _) => self.release(index),
                (Ok((_, message)), Work::Command(key)) => self.hear_of_command(key, &message),
                (Ok((_, message)), Work::File(key)) => self.hear_of_file(key, &message),
                _ => {}
            }
            incoming.consume(frame.len());
        }
        self.pool.workers[index].incoming = incoming;
        progressed
    }

    fn release(&mut self, index: usize) {
        let enough = self.pool.idle() >= MOST_IDLE;
        let worker = &mut self.pool.workers[index];
        worker.work = Work::Idle;
        if enough || !worker.outgoing.is_empty() {
            worker.retire();
        }
    }

    /// Collects the children that have ended, and continues stopped workers. Returns whether a stray had ended.
    pub(super) fn reap(&mut self) -> bool {
        let mut stray_ended = false;
        loop {
            let (status, mut usage) = (AtomicI32::new(0), sys::Usage::default());
            let pid = sys::wait(-1, &status, sys::WNOHANG | sys::WUNTRACED, &mut usage);
            let status = status.into_inner();
            let stopped = status & 0xff == 0x7f;
            if pid <= 0 {
                return stray_ended;
            } else if stopped && self.pool.is_worker(pid) {
                sys::kill(pid, sys::SIGCONT);
            } else if self.pool.is_worker(pid) {
                self.bury(pid);
            } else if !stopped {
                stray_ended = true;
                self.stray_ended(pid, status, &usage);
            }
        }
    }

    fn bury(&mut self, pid: Pid) {
        while self.read_worker(pid) {}
        let Some(index) = self.pool.workers.iter().position(|worker| worker.pid == pid) else { return };
        let worker = self.pool.workers.remove(index);
        self.pool.spare_at = Some(self.now + SPARE_DELAY);
        match worker.work {
            Work::Command(key) => self.lose_supervisor(key, &worker.progress),
            Work::File(key) => self.lose_file_worker(key, &worker.progress),
            Work::Idle | Work::Retired => {}
        }
    }
}
