//! TCP on the sandbox's loopback: connections to its servers, and from its programs to the proxy.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use super::channel::{Channel, Key, Kind};
use super::{Event, Guest, Watches};
use crate::sys;
use crate::wire::{Message, Step};

/// Further connections wait in the listener's backlog.
const MAX_PROXY_CONNECTIONS: usize = 256;

pub(super) enum Socket {
    /// A server may listen on either loopback address, so IPv6 is tried after IPv4.
    Connecting {
        stream: TcpStream,
        port: u16,
        v6: bool,
    },
    Connected,
}

impl Socket {
    pub(super) fn is_connected(&self) -> bool {
        matches!(self, Self::Connected)
    }
}

fn channel(key: Key, stream: &TcpStream, socket: Socket) -> io::Result<Channel> {
    stream.set_nodelay(true)?;
    let copy = || stream.try_clone().map(OwnedFd::from).map(Some);
    Ok(Channel::new(key, Kind::Socket(socket), [copy()?, None], copy()?))
}

impl Guest {
    pub(super) fn connect(&mut self, key: Key, port: u16, v6: bool) {
        let begun = sys::connect_loopback(port, v6)
            .and_then(|stream| channel(key, &stream.try_clone()?, Socket::Connecting { stream, port, v6 }));
        match begun {
            Ok(channel) => self.channels.push(channel),
            Err(error) => self.connect_failed(key, port, v6, sys::code(&error)),
        }
    }

    fn connect_failed(&mut self, key: Key, port: u16, v6: bool, errno: i32) {
        match errno {
            // Many sandboxes have no IPv6, and the answer that matters is that IPv4 was refused.
            _ if v6 => self.fail(key, Step::Socket, sys::ECONNREFUSED),
            sys::ECONNREFUSED => self.connect(key, port, true),
            _ => self.fail(key, Step::Socket, errno),
        }
    }

    /// Returns whether the channel is ready for payload.
    pub(super) fn finish_connecting(&mut self, key: Key) -> bool {
        let Some(channel) = self.channel(key) else { return false };
        let Kind::Socket(Socket::Connecting { ref stream, port, v6 }) = channel.kind else { return true };
        let errno = match (stream.take_error(), stream.peer_addr()) {
            _ if channel.abandoned => {
                self.remove(key);
                return false;
            }
            (Ok(Some(error)) | Err(error), _) => sys::code(&error),
            (_, Err(_)) => return false,
            // The kernel can pick the very port that is dialled as the source, and so connect a socket to itself.
            (_, Ok(peer)) if stream.local_addr().is_ok_and(|own| own == peer) => sys::ECONNREFUSED,
            _ => {
                channel.kind = Kind::Socket(Socket::Connected);
                self.send(key, &Message::Started);
                return true;
            }
        };
        self.remove(key);
        self.connect_failed(key, port, v6, errno);
        false
    }

    /// Opens the proxy's port, once. The kernel picks it, so that it is none that a program wants for itself.
    pub(super) fn listen(&mut self, key: Key) {
        let listener = self.proxy.take().map_or_else(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)), Ok);
        match listener.and_then(|listener| Ok((listener.local_addr()?.port(), listener))) {
            Ok((port, listener)) => {
                sys::set_nonblocking(&listener);
                self.proxy = Some(listener);
                self.link(key.link).into_iter().for_each(|link| link.serves_proxy = true);
                self.send(key, &Message::Listening { port });
            }
            Err(error) => self.fail(key, Step::Socket, sys::code(&error)),
        }
    }

    pub(super) fn watch_proxy(&self, watches: &mut Watches) {
        if let Some(listener) = &self.proxy
            && self.channels.iter().filter(|channel| channel.key.channel % 2 == 0).count() < MAX_PROXY_CONNECTIONS
        {
            watches.add(listener, sys::POLLIN, Event::Proxy);
        }
    }

    /// With no client attached the connection is dropped: the network is closed.
    pub(super) fn accept_proxy(&mut self) {
        let Some(Ok((stream, _))) = self.proxy.as_ref().map(TcpListener::accept) else { return };
        let preferred = self.proxy_link;
        let serving = self.links.iter_mut().filter(|link| link.serves_proxy);
        let Some(link) = serving.max_by_key(|link| link.id == preferred) else { return };
        link.last_even = link.last_even.checked_add(2).unwrap_or(2);
        let key = Key { link: link.id, channel: link.last_even };
        sys::set_nonblocking(&stream);
        if let (None, Ok(channel)) = (self.index_of(key), channel(key, &stream, Socket::Connected)) {
            self.channels.push(channel);
            self.send(key, &Message::Accepted);
        }
    }
}
