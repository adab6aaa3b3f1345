//! The clients' streams: how they arrive, what they ask for, and how they end.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use super::channel::Key;
use super::{Event, Guest, Watches};
use crate::buffer::Buffer;
use crate::options::Options;
use crate::sys::{self, POLLIN};
use crate::wire::{self, About, DATA_HEADER, Field, MAGIC, Malformed, Message, VERSION};

/// The link on the guest's own standard input and output.
pub(super) const OWNER: u32 = 0;
/// No more output is read while this much waits for a link, so a small frame is never far back in the queue.
/// It is far less than a chunk, as what still waits is moved to the front of the buffer before the next read.
const BACKLOG: usize = wire::CHUNK / 8;
/// Long enough for most short commands to end.
const LAZINESS: Duration = Duration::from_millis(3);
/// A client with work under way sends pings. One that has not for this long is gone, though its stream may not say so.
const SILENCE: Duration = Duration::from_secs(120);

pub(super) struct Link {
    pub(super) id: u32,
    pub(super) input: OwnedFd,
    pub(super) output: OwnedFd,
    outgoing: Buffer,
    incoming: Buffer,
    /// Set while nothing in `outgoing` is urgent.
    held_until: Option<Instant>,
    /// The relay that passed the descriptors exits when this is closed.
    _relay: Option<UnixStream>,
    greeted: bool,
    last_heard: Instant,
    pub(super) serves_proxy: bool,
    /// The last channel that the guest opened.
    pub(super) last_even: u32,
}

impl Link {
    pub(super) fn new(id: u32, input: OwnedFd, output: OwnedFd, relay: Option<UnixStream>, now: Instant) -> Self {
        sys::set_nonblocking(&input);
        sys::set_nonblocking(&output);
        sys::grow_pipe(&output, 2 * wire::CHUNK);
        let (outgoing, incoming, greeted, serves_proxy) = Default::default();
        Self {
            id,
            input,
            output,
            outgoing,
            incoming,
            held_until: None,
            _relay: relay,
            greeted,
            last_heard: now,
            serves_proxy,
            last_even: 0,
        }
    }

    /// Where to append a frame that is to leave at once.
    fn queue(&mut self) -> &mut Vec<u8> {
        self.held_until = None;
        self.outgoing.tail()
    }

    /// Reads once from `source`, straight into a data frame.
    pub(super) fn forward(&mut self, channel: u32, stderr: bool, source: &OwnedFd, limit: usize) -> io::Result<usize> {
        let out = self.outgoing.tail();
        let start = out.len();
        out.extend_from_slice(&[0; DATA_HEADER]);
        let read = sys::read(source, out, limit);
        if let Ok(count @ 1..) = read {
            out[start..][..DATA_HEADER].copy_from_slice(&wire::data_header(channel, stderr, count));
            self.held_until = None;
        } else {
            out.truncate(start);
        }
        read
    }

    pub(super) fn wants_to_write(&self) -> bool {
        !self.outgoing.is_empty() && self.held_until.is_none()
    }
}

/// The ways in for further clients.
pub(super) struct Doors {
    relays: Option<UnixListener>,
    sockets: Option<UnixListener>,
    /// Admitted relays that have not passed their descriptors yet, and companions, which never do.
    visitors: Vec<UnixStream>,
    last_link: u32,
}

impl Doors {
    pub(super) fn open(options: &Options) -> io::Result<Self> {
        let sockets = options.listen_fd.map(sys::inherit).transpose()?.map(UnixListener::from);
        let relays = options.relay_uid.map(|_| UnixListener::bind_addr(&crate::relay::address()?)).transpose()?;
        relays.iter().chain(&sockets).for_each(sys::set_nonblocking);
        Ok(Self { relays, sockets, visitors: Vec::new(), last_link: OWNER })
    }

    pub(super) fn watch(&self, watches: &mut Watches) {
        self.relays.iter().for_each(|listener| watches.add(listener, POLLIN, Event::Relay));
        self.sockets.iter().for_each(|listener| watches.add(listener, POLLIN, Event::Socket));
        self.visitors.iter().for_each(|visitor| watches.add(visitor, POLLIN, Event::Visitor(visitor.as_raw_fd())));
    }
}

impl Guest {
    /// Commands must not get in, or they could keep the sandbox alive and answer for the proxy.
    pub(super) fn accept_relay(&mut self) {
        let Some(Ok((visitor, _))) = self.doors.relays.as_ref().map(UnixListener::accept) else { return };
        if sys::peer(&visitor).is_some_and(|(_, uid)| Some(uid) == self.options.relay_uid && uid != sys::getuid()) {
            sys::set_nonblocking(&visitor);
            self.doors.visitors.push(visitor);
        }
    }

    pub(super) fn hear_visitor(&mut self, fd: RawFd) {
        let Some(index) = self.doors.visitors.iter().position(|visitor| visitor.as_raw_fd() == fd) else { return };
        let visitor = self.doors.visitors.swap_remove(index);
        let mut passed = Vec::new();
        if matches!(sys::receive_with(&visitor, &mut Vec::new(), 1, &mut passed), Ok(1))
            && sys::write(&visitor, b"!").is_ok()
        {
            match <[OwnedFd; 2]>::try_from(passed) {
                Ok([input, output]) => self.add_link(input, output, Some(visitor)),
                Err(_) => self.doors.visitors.push(visitor),
            }
        }
    }

    /// The socket's file is out of the commands' sight. Besides, a peer that has a pid here is one of them.
    pub(super) fn accept_socket(&mut self) {
        let Some(Ok((socket, _))) = self.doors.sockets.as_ref().map(UnixListener::accept) else { return };
        let outside = sys::getpid() != 1 || sys::peer(&socket).is_some_and(|(pid, _)| pid == 0);
        if let (true, Ok(copy)) = (outside, socket.try_clone()) {
            self.add_link(socket.into(), copy.into(), None);
        }
    }

    fn add_link(&mut self, input: OwnedFd, output: OwnedFd, relay: Option<UnixStream>) {
        self.doors.last_link += 1;
        self.links.push(Link::new(self.doors.last_link, input, output, relay, self.now));
    }

    pub(super) fn link(&mut self, id: u32) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| link.id == id)
    }

    pub(super) fn has_room(&self, key: Key) -> bool {
        self.links.iter().all(|link| link.id != key.link || link.outgoing.pending().len() < BACKLOG)
    }

    pub(super) fn send(&mut self, key: Key, message: &Message) {
        if let Some(link) = self.link(key.link) {
            message.encode(key.channel, link.queue());
        }
    }

    /// Sends a frame with the next one, or soon. Each write wakes every daemon that carries the stream.
    pub(super) fn send_lazily(&mut self, key: Key, message: &Message) {
        let latest = self.now + LAZINESS;
        if let Some(link) = self.link(key.link) {
            if link.outgoing.is_empty() {
                link.held_until = Some(latest);
            }
            message.encode(key.channel, link.outgoing.tail());
        }
    }

    /// Returns when a held frame is due.
    pub(super) fn flush_links(&mut self) -> Option<Instant> {
        let mut broken = Vec::new();
        for link in &mut self.links {
            link.held_until.take_if(|due| *due <= self.now);
            if link.wants_to_write() && link.outgoing.flush(&link.output).is_err() {
                broken.push(link.id);
            }
        }
        broken.into_iter().for_each(|id| self.drop_link(id, Ok(())));
        self.links.iter().filter_map(|link| link.held_until).min()
    }

    /// Returns when the next link will have been silent for too long. An owner may pause as long as it likes.
    pub(super) fn drop_silent_links(&mut self) -> Option<Instant> {
        self.options.idle_limit?;
        let busy =
            |link: &&Link| self.channels.iter().any(|channel| channel.key.link == link.id && channel.is_activity());
        let (end, id) = self.links.iter().filter(busy).map(|link| (link.last_heard + SILENCE, link.id)).min()?;
        if end <= self.now {
            self.drop_link(id, Ok(()));
        }
        Some(end)
    }

    /// Ends everything that the link's client had under way, as if it had dropped each future.
    fn drop_link(&mut self, id: u32, outcome: Result<(), String>) {
        self.links.retain(|link| link.id != id);
        let keys: Vec<Key> = self.channels.iter().map(|channel| channel.key).filter(|key| key.link == id).collect();
        keys.into_iter().for_each(|key| self.abandon(key));
        if id == OWNER && self.options.idle_limit.is_none() {
            self.outcome = Some(outcome);
        }
    }

    pub(super) fn read_link(&mut self, id: u32) {
        let now = self.now;
        let Some(link) = self.link(id) else { return };
        link.last_heard = now;
        let mut incoming = std::mem::take(&mut link.incoming);
        let open = incoming.fill(&link.input);
        match self.take_frames(id, &mut incoming) {
            Ok(()) if open => self.link(id).into_iter().for_each(|link| link.incoming = std::mem::take(&mut incoming)),
            Ok(()) => self.drop_link(id, Ok(())),
            Err(Malformed(reason)) => {
                self.send(Key { link: id, channel: 0 }, &Message::Refused { reason: reason.as_bytes() });
                self.flush_links();
                self.drop_link(id, Err(["the client broke the protocol: ", reason].concat()));
            }
        }
    }

    fn take_frames(&mut self, link: u32, incoming: &mut Buffer) -> Result<(), Malformed> {
        while let Some(frame) = incoming.frame()? {
            let (channel, message) = wire::decode(frame)?;
            self.dispatch(Key { link, channel }, &message, frame)?;
            incoming.consume(frame.len());
        }
        Ok(())
    }

    fn dispatch(&mut self, key: Key, message: &Message, frame: &[u8]) -> Result<(), Malformed> {
        use Message::*;
        let greeted = self.link(key.link).is_some_and(|link| std::mem::replace(&mut link.greeted, true));
        match message {
            Hello { magic: MAGIC, version } if !greeted => self.welcome(key, *version)?,
            _ if !greeted => return Err(Malformed("the stream does not begin with a greeting")),
            Data { .. } | Eof | Credit { .. } | Close | Signal { .. } | Resize { .. } => {
                return self.continue_channel(key, message, frame);
            }
            Ping => self.send(key, &Done),
            Shutdown => self.outcome = Some(Ok(())),
            _ if key.channel.is_multiple_of(2) || self.index_of(key).is_some() || self.pool.serves(key) => {
                return Err(Malformed("a request on a channel that is not free"));
            }
            Policy { text } => {
                self.policy = Some(text.to_vec());
                self.proxy_link = key.link;
                let others = self.links.iter_mut().filter(|link| link.id != key.link && link.greeted);
                others.for_each(|link| message.encode(0, link.queue()));
                self.send(key, &Done);
            }
            Spawn { command } => {
                self.proxy_link = key.link;
                self.start_command(key, command, frame);
            }
            File { .. } => self.start_file_job(key, frame.to_vec(), 1),
            Connect { port } => self.connect(key, *port, false),
            Listen => self.listen(key),
            Stop { target, grace_millis } => {
                let target = target.map(|channel| Key { channel, ..key });
                self.begin_stop(target, Duration::from_millis((*grace_millis).into()), Some(key));
            }
            _ => return Err(Malformed("a frame that a client may not send")),
        }
        self.last_activity = self.now;
        Ok(())
    }

    fn welcome(&mut self, key: Key, version: u32) -> Result<(), Malformed> {
        let mut about = Vec::new();
        About {
            uid: sys::getuid(),
            gid: sys::getgid(),
            shell: self.base.shell.as_deref(),
            oom_counter: self.oom.kills().is_some(),
            failed_checks: self.failed_checks.clone(),
            policy: self.policy.as_deref(),
        }
        .put(&mut about);
        self.send(key, &Message::Welcome { magic: MAGIC, version: VERSION, about: &about });
        if version == VERSION { Ok(()) } else { Err(Malformed("the client speaks another version")) }
    }
}
