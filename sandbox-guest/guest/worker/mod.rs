//! A worker: a child of the guest that does one job at a time with blocking calls, and is then used again.
//!
//! For a command it is the subreaper, so the command's tree is exactly the worker's descendants. For a file operation
//! it keeps a slow disk from holding up the guest. It speaks the wire format with the guest, and says `Close` when it
//! is free: for a command, when no descendant is left.

mod failure;
mod files;
mod launch;
mod lookup;
mod pack;
mod stream;
mod tar;
mod unpack;

use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

pub(crate) use lookup::Base;

use self::failure::Failure;
use crate::buffer::Buffer;
use crate::sys;
use crate::wire::{self, Exit, Message, Spawn};

/// What a worker has done, in memory that the guest shares, because a command can kill the worker at any moment.
#[repr(C)]
pub(crate) struct Progress {
    /// A file operation has begun.
    pub(crate) taken: AtomicBool,
    /// The command's process, or 0. The kernel writes it as part of creating that process.
    pub(crate) pid: AtomicI32,
    /// The status of the last child reaped. The kernel writes it as part of reaping.
    pub(crate) status: AtomicI32,
}

/// A mapping that holds a [`Progress`] and stays shared across `fork`.
pub(crate) struct SharedProgress(NonNull<Progress>);

impl SharedProgress {
    pub(crate) fn new() -> io::Result<Self> {
        let (read_write, shared_anonymous) = (3, 0x21);
        // SAFETY: a new anonymous mapping touches no existing memory.
        let address =
            unsafe { sys::mmap(std::ptr::null_mut(), size_of::<Progress>(), read_write, shared_anonymous, -1, 0) };
        NonNull::new(address.cast()).filter(|_| address as isize != -1).map(Self).ok_or_else(io::Error::last_os_error)
    }

    /// Keeps the mapping out of the workers that are forked later.
    pub(crate) fn stop_sharing(&self) {
        // SAFETY: MADV_DONTFORK affects only children, which never touch another worker's mapping.
        unsafe { sys::madvise(self.0.as_ptr().cast(), size_of::<Progress>(), 10) };
    }
}

impl std::ops::Deref for SharedProgress {
    type Target = Progress;

    fn deref(&self) -> &Progress {
        // SAFETY: the mapping lives as long as `self`, starts zeroed, and holds only atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedProgress {
    fn drop(&mut self) {
        // SAFETY: no reference to the mapping outlives `self`.
        unsafe { sys::munmap(self.0.as_ptr().cast(), size_of::<Progress>()) };
    }
}

/// The worker's end of its socket. If the guest has closed the other end, the worker exits.
struct Control {
    socket: UnixStream,
    incoming: Buffer,
    outgoing: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Control {
    /// Waits for a frame and moves it into `frame`.
    fn receive<'a>(&mut self, frame: &'a mut Vec<u8>) -> Message<'a> {
        loop {
            if let Ok(Some(bytes)) = self.incoming.frame() {
                frame.clear();
                frame.extend_from_slice(bytes);
                self.incoming.consume(frame.len());
                return wire::decode(frame).map_or_else(|_| sys::_exit(1), |(_, message)| message);
            }
            self.flush();
            match sys::receive_with(&self.socket, self.incoming.tail(), wire::CHUNK, &mut self.descriptors) {
                Ok(1..) => {}
                Err(error) if sys::later(&error) => {}
                _ => sys::_exit(0),
            }
        }
    }

    fn queue(&mut self, message: &Message) {
        message.encode(0, &mut self.outgoing);
    }

    fn flush(&mut self) {
        if self.socket.write_all(&self.outgoing).is_err() {
            sys::_exit(0);
        }
        self.outgoing.clear();
    }
}

/// Becomes a worker, in the child of a `fork`.
pub(crate) fn run(socket: &UnixStream, progress: &Progress, base: &Base) -> ! {
    sys::block_signals(u64::MAX);
    sys::set_flag(sys::PR_SET_CHILD_SUBREAPER, 1);
    sys::set_flag(sys::PR_SET_PDEATHSIG, sys::SIGKILL as _);
    // SAFETY: this function never returns, so the guest's owners of these descriptors are never used again.
    let socket = unsafe {
        sys::dup2(0, 2);
        sys::dup2(socket.as_raw_fd(), 3);
        sys::close_from(4);
        let inheritable = OwnedFd::from_raw_fd(3);
        let socket = sys::duplicate(3).unwrap_or_else(|_| sys::_exit(1));
        drop(inheritable);
        UnixStream::from(socket)
    };
    // Number 3 stays taken, so that a command's script can be moved there without meeting another descriptor.
    let _reserved = sys::duplicate(0);
    sys::setrlimit(sys::RLIMIT_NOFILE, &base.descriptor_limit);
    let mut control = Control { socket, incoming: Buffer::default(), outgoing: Vec::new(), descriptors: Vec::new() };
    let mut launcher = launch::Launcher::new(base);
    let fresh = heritage();
    let (mut frame, mut scratch) = (Vec::new(), Vec::new());
    loop {
        let mut spoilt = false;
        match control.receive(&mut frame) {
            Message::Spawn { command } => {
                supervise(&command, &mut launcher, &mut control, progress);
                control.queue(&Message::Close);
                control.flush();
                spoilt = heritage() != fresh;
            }
            Message::File { path, op } => {
                progress.taken.store(true, SeqCst);
                let mut stream = stream::Stream::new(&mut control, &mut scratch);
                let outcome = files::run(path, &op, &mut stream).and_then(|()| Ok(stream.flush()?));
                control.queue(&outcome.as_ref().map_or_else(Failure::message, |()| Message::Done));
                control.queue(&Message::Close);
                control.flush();
            }
            // What was still on its way to a job that has ended.
            _ => {}
        }
        // A worker's own memory would count towards the next command's peak.
        if spoilt || frame.capacity() > wire::WINDOW {
            sys::_exit(0);
        }
    }
}

/// What a command can change in its parent, and the next one would inherit: resource limits and priority.
fn heritage() -> ([[u64; 2]; 16], i32) {
    let mut limits = [[0; 2]; 16];
    for (resource, limit) in (0..).zip(&mut limits) {
        sys::getrlimit(resource, limit);
    }
    (limits, sys::getpriority(0, 0))
}

/// Runs a command and returns when none of its tree is left. If some of it outlives the first process, `Exited` is
/// sent a second time with the final usage.
fn supervise(command: &Spawn, launcher: &mut launch::Launcher, control: &mut Control, progress: &Progress) {
    let stdio = std::mem::take(&mut control.descriptors);
    let first = match launcher.start(command, &stdio, progress) {
        Ok(pid) => pid,
        Err(failure) => return control.queue(&failure.message()),
    };
    drop(stdio);
    control.queue(&Message::Started);
    control.flush();
    launcher.learn();

    let mut exit = Exit::default();
    let reap = |exit: &mut Exit, status: &AtomicI32, flags| {
        let mut usage = sys::Usage::default();
        let pid = sys::wait(-1, status, flags, &mut usage);
        exit.cpu_micros += usage.cpu_micros();
        exit.peak_memory = exit.peak_memory.max(usage.peak_bytes());
        pid
    };
    loop {
        match reap(&mut exit, &progress.status, 0) {
            -1 => sys::_exit(1),
            pid if pid == first => break,
            _ => {}
        }
    }
    exit.status = progress.status.load(SeqCst);
    let ignored = AtomicI32::new(0);
    if reap(&mut exit, &ignored, sys::WNOHANG) != -1 {
        control.queue(&Message::Exited { exit: exit.clone() });
        control.flush();
        while reap(&mut exit, &ignored, 0) != -1 {}
    }
    control.queue(&Message::Exited { exit });
}
