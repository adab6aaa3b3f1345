//! A channel, and the flow of its payload to and from descriptors.

use std::os::fd::OwnedFd;

use super::jobs::{Command, FileJob};
use super::pool::Work;
use super::sockets::Socket;
use super::stop::DEFAULT_GRACE;
use super::{Event, Guest, Watches};
use crate::buffer::Buffer;
use crate::sys::{self, POLLIN, POLLOUT};
use crate::wire::{CHUNK, Malformed, Message, WINDOW};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) link: u32,
    pub(super) channel: u32,
}

pub(super) enum Kind {
    Command(Command),
    File(FileJob),
    Socket(Socket),
}

pub(super) struct Channel {
    pub(super) key: Key,
    pub(super) kind: Kind,
    /// A command's stdout and stderr; else only the first.
    pub(super) outputs: [Option<OwnedFd>; 2],
    pub(super) input: Option<OwnedFd>,
    queued: Buffer,
    input_ended: bool,
    /// How much the guest may still send, and how much the client may.
    credit: usize,
    pub(super) allowance: usize,
    /// The client has closed it, and it only remains to be wound up.
    pub(super) abandoned: bool,
}

impl Channel {
    pub(super) fn new(key: Key, kind: Kind, outputs: [Option<OwnedFd>; 2], input: Option<OwnedFd>) -> Self {
        let queued = Buffer::default();
        Self {
            key,
            kind,
            outputs,
            input,
            queued,
            input_ended: false,
            credit: WINDOW,
            allowance: WINDOW,
            abandoned: false,
        }
    }

    /// The proxy's connections are opened from inside, so they must not keep the sandbox alive.
    pub(super) fn is_activity(&self) -> bool {
        self.key.channel % 2 == 1 && !self.abandoned
    }

    pub(super) fn watch(&self, watches: &mut Watches, link_has_room: bool) {
        let flowing = match &self.kind {
            Kind::Command(command) => command.announced,
            Kind::Socket(socket) => socket.is_connected(),
            Kind::File(_) => return,
        };
        if flowing && link_has_room && self.credit > 0 {
            for (index, output) in self.outputs.iter().enumerate() {
                output.iter().for_each(|fd| watches.add(fd, POLLIN, Event::Output(self.key, index)));
            }
        }
        if !self.queued.is_empty() || (!flowing && matches!(self.kind, Kind::Socket(_))) {
            self.input.iter().for_each(|fd| watches.add(fd, POLLOUT, Event::Input(self.key)));
        }
    }
}

impl Guest {
    pub(super) fn index_of(&self, key: Key) -> Option<usize> {
        self.channels.iter().position(|channel| channel.key == key)
    }

    pub(super) fn channel(&mut self, key: Key) -> Option<&mut Channel> {
        self.channels.iter_mut().find(|channel| channel.key == key)
    }

    pub(super) fn remove(&mut self, key: Key) -> Option<Channel> {
        Some(self.channels.swap_remove(self.index_of(key)?))
    }

    /// Handles a client's frame on an open channel. One for a channel that has ended was merely on its way.
    pub(super) fn continue_channel(&mut self, key: Key, message: &Message, frame: &[u8]) -> Result<(), Malformed> {
        let Some(channel) = self.channel(key).filter(|channel| !channel.abandoned) else { return Ok(()) };
        if let Message::Data { bytes, .. } = message {
            let allowed = channel.allowance.checked_sub(bytes.len()).filter(|_| !channel.input_ended);
            channel.allowance = allowed.ok_or(Malformed("data beyond a channel's credit or end"))?;
        }
        match (message, &channel.kind) {
            (Message::Close, _) => self.abandon(key),
            (Message::Data { .. } | Message::Eof | Message::Credit { .. }, Kind::File(_)) => {
                self.tell_file_job(key, frame)
            }
            (Message::Data { bytes, .. }, _) if channel.input.is_some() => {
                channel.queued.tail().extend_from_slice(bytes);
                self.write_input(key);
            }
            (Message::Eof, _) => {
                channel.input_ended = true;
                self.write_input(key);
            }
            (Message::Credit { bytes }, _) => channel.credit = channel.credit.saturating_add(*bytes as usize),
            (Message::Signal { number }, _) => self.signal_command(key, (*number).into()),
            (Message::Resize { size }, _) => {
                channel.outputs[0].iter().for_each(|master| sys::resize_terminal(master, size.rows, size.columns));
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn abandon(&mut self, key: Key) {
        let Some(channel) = self.channel(key).filter(|channel| !channel.abandoned) else { return };
        channel.abandoned = true;
        let outputs = std::mem::take(&mut channel.outputs);
        match channel.kind {
            // Input stays open, or the command could take the part that it has for the whole.
            Kind::Command(_) => {
                self.sinks.extend(outputs.into_iter().flatten());
                self.begin_stop(Some(key), DEFAULT_GRACE, None);
            }
            Kind::File(_) => {
                self.remove(key);
                if let Some(worker) = self.pool.doing(Work::File(key)) {
                    Message::Close.encode(0, worker.outgoing.tail());
                }
            }
            // What was sent before the close is still delivered.
            Kind::Socket(_) => {
                channel.input_ended = true;
                self.write_input(key);
            }
        }
    }

    pub(super) fn write_input(&mut self, key: Key) {
        if !self.finish_connecting(key) {
            return;
        }
        let Some(channel) = self.channel(key) else { return };
        let mut news = None;
        match channel.input.as_ref().map(|input| channel.queued.flush(input)) {
            Some(Err(_)) => {
                (channel.input, channel.queued) = Default::default();
                news = Some(Message::InputClosed);
            }
            Some(Ok(_)) if channel.input_ended && channel.queued.is_empty() => {
                if let (Some(socket), Kind::Socket(_)) = (channel.input.take(), &channel.kind) {
                    sys::shutdown(std::os::fd::AsRawFd::as_raw_fd(&socket), 1);
                }
            }
            Some(Ok(_)) => {
                let written = WINDOW - channel.allowance - channel.queued.pending().len();
                if written >= WINDOW / 4 {
                    channel.allowance += written;
                    news = Some(Message::Credit { bytes: written as u32 });
                }
            }
            None => {}
        }
        news.inspect(|message| self.send(key, message));
        self.drop_if_spent(key);
    }

    pub(super) fn read_output(&mut self, key: Key, stream: usize) {
        let Some(index) = self.index_of(key).filter(|_| self.has_room(key)) else { return };
        let limit = self.channels[index].credit.min(CHUNK);
        let Some(output) = self.channels[index].outputs[stream].take_if(|_| limit > 0) else { return };
        let sent = self.forward(key, &output, stream, limit);
        let channel = &mut self.channels[index];
        let is_socket = matches!(channel.kind, Kind::Socket(_));
        match sent {
            Ok(count @ 1..) => {
                channel.credit -= count;
                if let Kind::Command(command) = &mut channel.kind {
                    command.note_output(&output, stream, count);
                }
                channel.outputs[stream] = Some(output);
            }
            Err(error) if sys::later(&error) => channel.outputs[stream] = Some(output),
            Ok(0) if is_socket => {
                self.send(key, &Message::Eof);
                self.drop_if_spent(key);
            }
            Err(_) if is_socket => {
                self.remove(key);
                self.send(key, &Message::Close);
            }
            _ => {}
        }
    }

    pub(super) fn forward(
        &mut self,
        key: Key,
        output: &OwnedFd,
        stream: usize,
        limit: usize,
    ) -> std::io::Result<usize> {
        self.link(key.link).map_or(Ok(0), |link| link.forward(key.channel, stream == 1, output, limit))
    }

    fn drop_if_spent(&mut self, key: Key) {
        let spent = |it: &Channel| matches!(it.kind, Kind::Socket(_)) && it.input.is_none() && it.outputs[0].is_none();
        self.channels.retain(|channel| channel.key != key || !spent(channel));
    }
}
