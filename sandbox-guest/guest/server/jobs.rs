//! The life of the channels that a worker serves: commands and file operations.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::Guest;
use super::channel::{Channel, Key, Kind};
use super::pool::Work;
use crate::sys::{self, Pid};
use crate::wire::{CHUNK, Exit, Message, OVERDRAFT, Spawn, Step, WINDOW};
use crate::worker::Progress;

/// A worker can be killed while idle and not have died yet. A job that it never began goes to another, this often.
const ATTEMPTS: u8 = 16;
const SLOW_START: Duration = Duration::from_millis(50);
/// What a terminal can hold, with a wide margin. It cannot be asked.
const TERMINAL_BACKLOG: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Command {
    /// The request and the child's standard streams, until it has started.
    request: Vec<u8>,
    stdio: Vec<OwnedFd>,
    requested: Option<Instant>,
    attempts: u8,
    terminal: bool,
    /// The client has been told that it started.
    pub(super) announced: bool,
    pid: Pid,
    /// Its worker was killed, so its first process is the guest's child.
    pub(super) adopted: bool,
    pub(super) exit: Option<Exit>,
    oom_before: Option<u64>,
    /// How much each output has carried, up to a window.
    carried: [usize; 2],
}

impl Command {
    /// A larger pipe means fewer wake-ups for bulk output, but counts against the user's quota, so few get one.
    pub(super) fn note_output(&mut self, pipe: &OwnedFd, stream: usize, count: usize) {
        if self.carried[stream] < WINDOW {
            self.carried[stream] += count;
            if self.carried[stream] >= WINDOW {
                sys::grow_pipe(pipe, 2 * CHUNK);
            }
        }
    }
}

pub(super) struct FileJob {
    /// All that was sent to the worker, until it has begun.
    replay: Vec<u8>,
    attempts: u8,
}

impl Guest {
    pub(super) fn command(&self, key: Key) -> Option<&Command> {
        match &self.channels[self.index_of(key)?].kind {
            Kind::Command(command) => Some(command),
            _ => None,
        }
    }

    fn command_mut(&mut self, key: Key) -> Option<&mut Command> {
        match &mut self.channel(key)?.kind {
            Kind::Command(command) => Some(command),
            _ => None,
        }
    }

    /// The pid of the command's first process, or 0 before there is one.
    pub(super) fn first_pid(&self, key: Key) -> Pid {
        match self.pool.workers.iter().find(|worker| worker.work == Work::Command(key)) {
            Some(worker) => worker.progress.pid.load(SeqCst),
            None => self.command(key).map_or(0, |command| command.pid),
        }
    }

    /// The running command whose first process this is.
    pub(super) fn command_of(&self, pid: Pid) -> Option<Key> {
        let is_it = |channel: &&Channel| match &channel.kind {
            Kind::Command(Command { exit: None, pid: 0, .. }) => self.first_pid(channel.key) == pid,
            Kind::Command(command) => command.exit.is_none() && command.pid == pid,
            _ => false,
        };
        self.channels.iter().find(is_it).map(|channel| channel.key)
    }

    pub(super) fn signal_command(&self, key: Key, signal: i32) {
        if let (Some(Command { exit: None, .. }), pid @ 2..) = (self.command(key), self.first_pid(key)) {
            sys::kill(-pid, signal);
        }
    }

    pub(super) fn start_command(&mut self, key: Key, spawn: &Spawn, frame: &[u8]) {
        match self.prepare(key, spawn, frame) {
            Ok(channel) => {
                self.channels.push(channel);
                self.assign_command(key);
            }
            Err(error) => self.fail(key, Step::Resources, sys::code(&error)),
        }
    }

    fn prepare(&self, key: Key, spawn: &Spawn, frame: &[u8]) -> io::Result<Channel> {
        let (outputs, input, stdio);
        if let Some(size) = &spawn.terminal {
            let (master, slave) = sys::open_terminal()?;
            sys::resize_terminal(&master, size.rows, size.columns);
            (outputs, input, stdio) = ([Some(master.try_clone()?), None], Some(master), vec![slave]);
        } else {
            let ((stdout, their_stdout), (stderr, their_stderr)) = (sys::pipe()?, sys::pipe()?);
            let (their_stdin, stdin) = spawn.stdin.then(sys::pipe).transpose()?.unzip();
            [&stdout, &stderr].into_iter().chain(&stdin).for_each(sys::set_nonblocking);
            (outputs, input) = ([Some(stdout), Some(stderr)], stdin);
            stdio = their_stdin.into_iter().chain([their_stdout, their_stderr]).collect();
        }
        let (terminal, oom_before) = (spawn.terminal.is_some(), self.oom.kills());
        let command = Command {
            request: frame.to_vec(),
            stdio,
            requested: Some(self.now),
            terminal,
            oom_before,
            ..Command::default()
        };
        Ok(Channel::new(key, Kind::Command(command), outputs, input))
    }

    fn assign_command(&mut self, key: Key) {
        let null = self.null.as_raw_fd();
        let Some(command) = self.command_mut(key) else { return };
        command.attempts += 1;
        let descriptors = match command.stdio.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>()[..] {
            [terminal] => [terminal; 3],
            [stdout, stderr] => [null, stdout, stderr],
            [stdin, stdout, stderr, ..] => [stdin, stdout, stderr],
            [] => [null; 3],
        };
        let request = std::mem::take(&mut command.request);
        let assigned = match command.attempts {
            ..=ATTEMPTS => self.assign(Work::Command(key), &request, &descriptors),
            _ => Err(io::Error::from_raw_os_error(sys::EAGAIN)),
        };
        match (assigned, self.command_mut(key)) {
            (Ok(()), Some(command)) => command.request = request,
            (Ok(()), None) => {}
            (Err(error), _) => {
                self.remove(key);
                self.fail(key, Step::Resources, sys::code(&error));
            }
        }
    }

    pub(super) fn hear_of_command(&mut self, key: Key, message: &Message) {
        match message {
            Message::Started => self.announce(key, self.first_pid(key)),
            Message::Exited { exit } => self.record_exit(key, exit.clone()),
            _ => {
                self.remove(key);
                self.send(key, message);
            }
        }
    }

    fn announce(&mut self, key: Key, pid: Pid) {
        let Some(command) = self.command_mut(key).filter(|command| !command.announced) else { return };
        (command.announced, command.pid, command.request) = (true, pid, Vec::new());
        // While the guest holds a terminal's slave, the master reports no hang-up, so a command may close and reopen it.
        if !command.terminal {
            command.stdio.clear();
        }
        // A caller who has input to write is waiting for this frame.
        match self.channel(key).and_then(|channel| channel.input.as_ref()) {
            Some(_) => self.send(key, &Message::Started),
            None => self.send_lazily(key, &Message::Started),
        }
    }

    /// A process that another command stops just before it executes its program would never be reported as started,
    /// and so never meet its deadline. Returns when to look again.
    pub(super) fn nudge_starts(&self) -> Option<Instant> {
        let mut next = None;
        for channel in &self.channels {
            if let Kind::Command(Command { announced: false, requested: Some(since), .. }) = channel.kind {
                next = Some(self.now + SLOW_START);
                if let (true, pid @ 2..) = (self.now >= since + SLOW_START, self.first_pid(channel.key)) {
                    sys::kill(pid, sys::SIGCONT);
                }
            }
        }
        next
    }

    fn record_exit(&mut self, key: Key, exit: Exit) {
        let Some(command) = self.command_mut(key) else { return };
        command.exit = Some(exit);
        self.finish_command(key);
    }

    /// Sends the rest of the output and the end, once the first process has ended and no stop is under way.
    pub(super) fn finish_command(&mut self, key: Key) {
        if self.is_stopping(key) || self.command(key).is_none_or(|command| command.exit.is_none()) {
            return;
        }
        let Some(Channel { kind: Kind::Command(command), outputs, .. }) = self.remove(key) else { return };
        for (stream, output) in outputs.into_iter().enumerate() {
            let Some(output) = output else { continue };
            // What a background job writes from now on is not the command's.
            let mut left = if command.terminal { TERMINAL_BACKLOG } else { sys::readable(&output).min(OVERDRAFT) };
            while left > 0
                && let Ok(count @ 1..) = self.forward(key, &output, stream, left.min(CHUNK))
            {
                left -= count;
            }
            self.sinks.push(output);
        }
        let oom_kills = command.oom_before.zip(self.oom.kills()).map(|(before, after)| after.saturating_sub(before));
        self.send(key, &Message::Exited { exit: Exit { oom_kills, ..command.exit.unwrap_or_default() } });
    }

    /// The command's worker is dead.
    pub(super) fn lose_supervisor(&mut self, key: Key, progress: &Progress) {
        let pid = progress.pid.load(SeqCst);
        if pid == 0 {
            return self.assign_command(key);
        }
        self.announce(key, pid);
        let Some(command) = self.command_mut(key) else { return };
        command.adopted = true;
        if command.exit.is_none() {
            let (status, mut usage) = (AtomicI32::new(0), sys::Usage::default());
            match sys::wait(pid, &status, sys::WNOHANG, &mut usage) {
                0 => {}
                // The worker reaped it, and died before it could say so.
                -1 => self.stray_ended(pid, progress.status.load(SeqCst), &usage),
                _ => self.stray_ended(pid, status.into_inner(), &usage),
            }
        }
    }

    pub(super) fn stray_ended(&mut self, pid: Pid, status: i32, usage: &sys::Usage) {
        let Some(key) = self.command_of(pid) else { return };
        self.announce(key, pid);
        let (cpu_micros, peak_memory) = (usage.cpu_micros(), usage.peak_bytes());
        self.record_exit(key, Exit { status, cpu_micros, peak_memory, oom_kills: None });
    }

    pub(super) fn start_file_job(&mut self, key: Key, frames: Vec<u8>, attempts: u8) {
        match self.assign(Work::File(key), &frames, &[]) {
            Ok(()) => {
                let job = Kind::File(FileJob { replay: frames, attempts });
                match self.channel(key) {
                    Some(channel) => channel.kind = job,
                    None => self.channels.push(Channel::new(key, job, [None, None], None)),
                }
            }
            Err(error) => {
                self.remove(key);
                self.fail(key, Step::Resources, sys::code(&error));
            }
        }
    }

    pub(super) fn tell_file_job(&mut self, key: Key, frame: &[u8]) {
        let Some(worker) = self.pool.doing(Work::File(key)) else { return };
        worker.outgoing.tail().extend_from_slice(frame);
        let taken = worker.progress.taken.load(SeqCst);
        match self.channel(key).map(|channel| &mut channel.kind) {
            Some(Kind::File(job)) if taken => job.replay = Vec::new(),
            Some(Kind::File(job)) => job.replay.extend_from_slice(frame),
            _ => {}
        }
    }

    pub(super) fn hear_of_file(&mut self, key: Key, message: &Message) {
        let Some(channel) = self.channel(key) else { return };
        match message {
            Message::Data { .. } => {}
            Message::Credit { bytes } => channel.allowance += *bytes as usize,
            _ => drop(self.remove(key)),
        }
        self.send(key, message);
    }

    pub(super) fn lose_file_worker(&mut self, key: Key, progress: &Progress) {
        let Some(Channel { kind: Kind::File(job), .. }) = self.channel(key) else { return };
        if progress.taken.load(SeqCst) || job.attempts == ATTEMPTS {
            self.remove(key);
            self.fail(key, Step::Interrupted, 0);
        } else {
            let (frames, attempts) = (std::mem::take(&mut job.replay), job.attempts + 1);
            self.start_file_job(key, frames, attempts);
        }
    }
}
