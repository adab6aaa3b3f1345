//! Ending a command's tree, or every process: TERM, a grace, then KILL until nothing is left.
//!
//! A command's tree is its worker's descendants. If the worker was killed, the tree has fallen to the guest and can
//! no longer be told from others that did, so stopping such a command ends all of these strays.

use std::time::{Duration, Instant};

use super::channel::Key;
use super::pool::Work;
use super::{Guest, tree};
use crate::sys::{self, Pid};
use crate::wire::Message;

/// For a command whose caller has gone.
pub(super) const DEFAULT_GRACE: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

pub(super) struct Stop {
    /// The command, or `None` for every process.
    pub(super) target: Option<Key>,
    reply: Option<Key>,
    kill_at: Instant,
    warned: bool,
    next_sweep: Option<Instant>,
    pause: Duration,
    /// Whether the last sweep found nothing to stop.
    found_none: bool,
}

impl Stop {
    pub(super) fn is_new(&self) -> bool {
        self.next_sweep.is_none()
    }

    fn signal(&self, now: Instant) -> i32 {
        match self.warned {
            _ if now >= self.kill_at => sys::SIGKILL,
            false => sys::SIGTERM,
            true => 0,
        }
    }
}

impl Guest {
    pub(super) fn begin_stop(&mut self, target: Option<Key>, grace: Duration, reply: Option<Key>) {
        // A guest that was starved may have the command's end waiting beside the stop, and the end came first.
        if let Some(pid) = target.and_then(|key| self.pool.doing(Work::Command(key))).map(|worker| worker.pid) {
            self.read_worker(pid);
        }
        // The background jobs of a command that has ended live on.
        let ended = |key| self.command(key).is_none_or(|command| command.exit.is_some()) && !self.is_stopping(key);
        if !target.is_some_and(ended) {
            let (kill_at, pause) = (self.now + grace, FIRST_PAUSE);
            self.stops.push(Stop { target, reply, kill_at, warned: false, next_sweep: None, pause, found_none: false });
        } else if let Some(reply) = reply {
            self.send(reply, &Message::Stopped { was_running: false });
        }
    }

    pub(super) fn is_stopping(&self, key: Key) -> bool {
        self.stops.iter().any(|stop| stop.target == Some(key))
    }

    /// Signals what is due, confirms what is gone, and returns when to come back.
    pub(super) fn advance_stops(&mut self) -> Option<Instant> {
        if self.stops.is_empty() {
            return None;
        }
        self.sweep();
        while let Some(index) = self.stops.iter().position(|stop| self.is_complete(stop)) {
            let stop = self.stops.swap_remove(index);
            if let Some(reply) = stop.reply {
                self.send(reply, &Message::Stopped { was_running: true });
            }
            if let Some(key) = stop.target {
                self.finish_command(key);
            }
        }
        self.stops.iter().filter_map(|stop| stop.next_sweep).min()
    }

    fn is_complete(&self, stop: &Stop) -> bool {
        let supervised = |work| matches!(work, Work::Command(key) if stop.target.is_none_or(|target| target == key));
        !self.pool.workers.iter().any(|worker| supervised(worker.work))
            && (stop.found_none || !self.covers_strays(stop))
    }

    fn covers_strays(&self, stop: &Stop) -> bool {
        stop.target.is_none_or(|key| self.command(key).is_some_and(|command| command.adopted))
    }

    fn covers(&self, stop: &Stop, root: Pid, pid: Pid) -> bool {
        let Some(target) = stop.target else { return !self.pool.is_worker(pid) };
        if let Some(worker) = self.pool.find(root) {
            return pid != root && worker.work == Work::Command(target);
        }
        let adopted_by_another = self.command_of(root).is_some_and(|key| key != target);
        self.covers_strays(stop) && !adopted_by_another
    }

    /// One pass over `/proc` serves all the stops that are due.
    fn sweep(&mut self) {
        let now = self.now;
        let is_due = |stop: &Stop| stop.next_sweep.is_none_or(|next| next <= now);
        // TERM waits until there is a process to get it.
        let has_begun = |stop: &Stop| stop.target.is_none_or(|key| self.first_pid(key) != 0);
        let mut due: Vec<_> = (self.stops.iter().enumerate())
            .filter(|(_, stop)| is_due(stop))
            .map(|(index, stop)| (index, has_begun(stop), false))
            .collect();
        if due.is_empty() {
            return;
        }
        // A fork loop is mostly in the command's own group, and would slow the pass by competing with it.
        for stop in self.stops.iter().filter(|stop| is_due(stop) && now >= stop.kill_at) {
            if let Some(key) = stop.target {
                self.signal_command(key, sys::SIGKILL);
            }
        }
        tree::signal(|root, pid| {
            let mut strongest = None;
            for (index, has_begun, found) in &mut due {
                let stop = &self.stops[*index];
                if self.covers(stop, root, pid) {
                    *found = true;
                    let signal = if *has_begun || now >= stop.kill_at { stop.signal(now) } else { 0 };
                    if strongest != Some(sys::SIGKILL) && (signal != 0 || strongest.is_none()) {
                        strongest = Some(signal);
                    }
                }
            }
            strongest
        });
        for (index, has_begun, found) in due {
            let strays = self.covers_strays(&self.stops[index]);
            // A process that forks and exits during the pass may be missed, but then its remains are a child here.
            let found = found || (strays && self.reap());
            let stop = &mut self.stops[index];
            stop.warned |= has_begun;
            stop.found_none = strays && !found;
            stop.next_sweep = Some(if now >= stop.kill_at {
                now + stop.pause
            } else if stop.warned && !strays {
                // The worker reports the end of its tree, so there is nothing to look for during the grace.
                stop.pause = FIRST_PAUSE;
                stop.kill_at
            } else {
                stop.kill_at.min(now + stop.pause)
            });
            stop.pause = LONGEST_PAUSE.min(stop.pause * 2);
        }
    }
}
