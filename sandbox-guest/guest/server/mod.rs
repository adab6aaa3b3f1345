//! The guest proper: one thread and one `poll` loop, so that it needs no new task to answer or to kill.

mod channel;
mod jobs;
mod links;
mod oom;
mod pool;
mod sockets;
mod stop;
mod tree;

use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use self::channel::{Channel, Key};
use self::links::{Doors, Link};
use self::oom::Oom;
use self::pool::Pool;
use self::stop::Stop;
use crate::options::Options;
use crate::sys::{self, POLLIN, POLLOUT, Pid, PollFd};
use crate::worker::Base;
use crate::{defence, wire};

/// What a descriptor in the poll set belongs to. An event may remove the owner of a later one, so these are names
/// to look up rather than indices.
#[derive(Clone, Copy)]
enum Event {
    Signal,
    Relay,
    Socket,
    Visitor(i32),
    Proxy,
    LinkReadable(u32),
    /// Only wakes the loop, which then writes what is queued.
    Writable,
    Worker(Pid),
    Output(Key, usize),
    Input(Key),
    Sink(i32),
}

#[derive(Default)]
struct Watches {
    descriptors: Vec<PollFd>,
    events: Vec<Event>,
}

impl Watches {
    fn add(&mut self, fd: &impl AsRawFd, events: i16, event: Event) {
        self.descriptors.push(PollFd { fd: fd.as_raw_fd(), events, revents: 0 });
        self.events.push(event);
    }
}

struct Guest {
    options: Options,
    base: Base,
    failed_checks: Vec<&'static [u8]>,
    oom: Oom,
    signals: OwnedFd,
    null: OwnedFd,
    doors: Doors,
    links: Vec<Link>,
    channels: Vec<Channel>,
    pool: Pool,
    stops: Vec<Stop>,
    /// The output of background jobs, which is read and thrown away so that they neither block nor get SIGPIPE.
    sinks: Vec<OwnedFd>,
    proxy: Option<TcpListener>,
    /// The link that gets the proxy's connections, if it is still there.
    proxy_link: u32,
    policy: Option<Vec<u8>>,
    now: Instant,
    started: Instant,
    last_activity: Instant,
    /// Set when the guest is to exit.
    outcome: Option<Result<(), String>>,
}

pub(crate) fn run(options: Options) -> Result<(), String> {
    let mut guest = Guest::start(options).map_err(|error| format!("cannot start: {error}"))?;
    let mut watches = Watches::default();
    for turn in 0usize.. {
        let due = guest.keep_time();
        guest.flush_workers();
        let held = guest.flush_links();
        if guest.outcome.is_some() {
            break;
        }
        // A link that broke just now leaves commands to stop.
        let unswept = guest.stops.iter().any(Stop::is_new).then_some(guest.now);
        let timeout = earliest([due, held, unswept]).map(|next| next.saturating_duration_since(guest.now));
        guest.watch(&mut watches, turn);
        let was_busy = guest.is_busy();
        let millis = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000).min(i32::MAX as u128) as i32);
        sys::poll(&mut watches.descriptors, millis);
        guest.now = Instant::now();
        if was_busy {
            guest.last_activity = guest.now;
        }
        for (fd, event) in watches.descriptors.drain(..).zip(watches.events.drain(..)) {
            if fd.revents != 0 {
                guest.handle(event);
            }
        }
    }
    // The kernel does this for a PID 1.
    while sys::getpid() != 1 && tree::signal(|_, _| Some(sys::SIGKILL)) > 0 {
        guest.reap();
    }
    guest.outcome.unwrap_or(Ok(()))
}

fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}

impl Guest {
    fn start(options: Options) -> std::io::Result<Self> {
        let watched = sys::signal_set(&[sys::SIGCHLD, sys::SIGTERM]);
        sys::limit_idle_heap();
        sys::default_signals();
        sys::block_signals(watched | sys::signal_set(&[sys::SIGPIPE]));
        // This opens a file of /proc/self, which hardening then closes to the guest itself.
        let oom = Oom::open(options.oom.as_ref());
        let doors = Doors::open(&options)?;
        let now = Instant::now();
        let mut links = Vec::new();
        if !options.no_stdio {
            links.push(Link::new(links::OWNER, sys::duplicate(0)?, sys::duplicate(1)?, None, now));
        }
        let null = OwnedFd::from(std::fs::File::options().read(true).write(true).open("/dev/null")?);
        // SAFETY: nothing owns standard input and output. With them replaced, dropping the link ends its stream.
        unsafe {
            sys::dup2(null.as_raw_fd(), 0);
            sys::dup2(null.as_raw_fd(), 1);
        }
        let failed_checks = defence::harden_and_test(options.proven);
        let base = Base::capture(&options.hidden_variables);
        sys::setrlimit(sys::RLIMIT_NOFILE, &[base.descriptor_limit[1]; 2]);
        if options.process_limit.is_some_and(|limit| sys::setrlimit(sys::RLIMIT_NPROC, &[limit; 2]) < 0) {
            return Err(std::io::Error::last_os_error());
        }
        // The idle clock starts with the first greeting, or when the wait for it is over.
        let last_activity = now.checked_add(options.first_contact).unwrap_or(now);
        Ok(Self {
            options,
            base,
            failed_checks,
            oom,
            signals: sys::signal_descriptor(watched)?,
            null,
            doors,
            links,
            channels: Vec::new(),
            pool: Pool::new(now),
            stops: Vec::new(),
            sinks: Vec::new(),
            proxy: None,
            proxy_link: links::OWNER,
            policy: None,
            now,
            started: now,
            last_activity,
            outcome: None,
        })
    }

    /// Whether a caller has a command, a file operation or a port open.
    fn is_busy(&self) -> bool {
        self.channels.iter().any(Channel::is_activity)
    }

    /// Does what is due, and returns when the next thing is.
    fn keep_time(&mut self) -> Option<Instant> {
        let silent = self.drop_silent_links();
        let idle = self.options.idle_limit.filter(|_| !self.is_busy());
        let idle_end = idle.and_then(|limit| self.last_activity.checked_add(limit));
        let life_end = self.options.lifetime.and_then(|limit| self.started.checked_add(limit));
        if [idle_end, life_end].iter().flatten().any(|end| *end <= self.now) {
            self.outcome = Some(Ok(()));
        }
        earliest([silent, idle_end, life_end, self.advance_stops(), self.tend_pool(), self.nudge_starts()])
    }

    fn watch(&self, watches: &mut Watches, turn: usize) {
        for link in &self.links {
            watches.add(&link.input, POLLIN, Event::LinkReadable(link.id));
            if link.wants_to_write() {
                watches.add(&link.output, POLLOUT, Event::Writable);
            }
        }
        // The first to be read may fill the link, so each channel takes its turn at being first.
        let (late, early) = self.channels.split_at(turn % self.channels.len().max(1));
        for channel in early.iter().chain(late) {
            channel.watch(watches, self.has_room(channel.key));
        }
        self.watch_workers(watches);
        for sink in &self.sinks {
            watches.add(sink, POLLIN, Event::Sink(sink.as_raw_fd()));
        }
        self.doors.watch(watches);
        self.watch_proxy(watches);
        watches.add(&self.signals, POLLIN, Event::Signal);
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal => self.take_signals(),
            Event::Relay => self.accept_relay(),
            Event::Socket => self.accept_socket(),
            Event::Visitor(fd) => self.hear_visitor(fd),
            Event::Proxy => self.accept_proxy(),
            Event::LinkReadable(link) => self.read_link(link),
            Event::Writable => {}
            Event::Worker(pid) => drop(self.read_worker(pid)),
            Event::Output(key, index) => self.read_output(key, index),
            Event::Input(key) => self.write_input(key),
            Event::Sink(fd) => {
                let open = |sink: &OwnedFd| crate::buffer::Buffer::default().fill(sink);
                self.sinks.retain(|sink| sink.as_raw_fd() != fd || open(sink));
            }
        }
    }

    fn take_signals(&mut self) {
        const RECORD: usize = 128;
        let mut records = Vec::new();
        let _ = sys::read(&self.signals, &mut records, 4 * RECORD);
        for record in records.chunks_exact(RECORD) {
            // A code of SI_USER with pid 0 is `kill` from outside the namespace, which no command can forge.
            let from_outside = record[8..16] == [0; 8] || sys::getpid() != 1;
            if record[..4] == sys::SIGTERM.to_ne_bytes() && from_outside {
                self.outcome = Some(Ok(()));
            }
        }
        self.reap();
    }

    fn fail(&mut self, key: Key, step: wire::Step, errno: i32) {
        self.send(key, &wire::Message::Failed { step, errno, detail: b"" });
    }
}
