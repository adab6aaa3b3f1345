//! Starting one process with exactly the descriptors, session and confinement that it is meant to have.
//!
//! `std::process::Command` would `fork` for this, which costs a large caller milliseconds per command, and it lets
//! the caller's other descriptors and ignored signals through.

mod child;

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

#[cfg(target_os = "linux")]
use crate::linux::{mark::Mark, seccomp::Instruction};

/// The most descriptors that a child is given.
const MAX_DESCRIPTORS: usize = 10;

/// How to start a process. It always leads a new session, with default signal handling.
pub(crate) struct Launch<'a> {
    program: CString,
    arguments: Vec<CString>,
    environment: Vec<CString>,
    directory: CString,
    descriptors: Vec<BorrowedFd<'a>>,
    terminal: bool,
    #[cfg(target_os = "linux")]
    linux: Linux<'a>,
}

/// What only Linux can do to a process before it runs.
#[cfg(target_os = "linux")]
#[derive(Default)]
struct Linux<'a> {
    cgroups: &'a [File],
    mark: Option<Mark>,
    confinement: Option<(BorrowedFd<'a>, &'a [Instruction])>,
}

#[cfg(target_os = "linux")]
impl<'a> Launch<'a> {
    /// Open files through which the child moves itself into cgroups.
    pub(crate) fn cgroups(mut self, entries: &'a [File]) -> Self {
        self.linux.cgroups = entries;
        self
    }

    pub(crate) fn mark(mut self, mark: Option<Mark>) -> Self {
        self.linux.mark = mark;
        self
    }

    /// A Landlock ruleset and a system-call filter, which come with the loss of every capability.
    pub(crate) fn confine(mut self, ruleset: BorrowedFd<'a>, filter: &'a [Instruction]) -> Self {
        self.linux.confinement = Some((ruleset, filter));
        self
    }
}

/// Where starting a process went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(crate) enum Step {
    Prepare = 1,
    Directory = 2,
    Execute = 3,
}

/// A process that never ran.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) step: Step,
    pub(crate) error: io::Error,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { step: Step::Prepare, error }
    }
}

impl<'a> Launch<'a> {
    /// `program` is a path and is not searched for; `arguments` begin with the name that it sees for itself.
    pub(crate) fn new(
        program: &Path,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        stdio: [BorrowedFd<'a>; 3],
    ) -> io::Result<Self> {
        Ok(Self {
            program: c_string(program)?,
            arguments: arguments.into_iter().map(c_string).collect::<io::Result<_>>()?,
            environment: Vec::new(),
            directory: c"/".to_owned(),
            descriptors: stdio.to_vec(),
            terminal: false,
            #[cfg(target_os = "linux")]
            linux: Linux::default(),
        })
    }

    pub(crate) fn environment<K: AsRef<OsStr>, V: AsRef<OsStr>>(
        mut self,
        variables: impl IntoIterator<Item = (K, V)>,
    ) -> io::Result<Self> {
        for (name, value) in variables {
            self.environment.push(CString::new([name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes()].concat())?);
        }
        Ok(self)
    }

    /// The working directory, which is entered from inside the confinement.
    pub(crate) fn directory(mut self, directory: &Path) -> io::Result<Self> {
        self.directory = c_string(directory)?;
        Ok(self)
    }

    /// Makes the standard input the controlling terminal.
    pub(crate) fn terminal(mut self, terminal: bool) -> Self {
        self.terminal = terminal;
        self
    }

    /// Hands on further descriptors, numbered from 3.
    pub(crate) fn pass(mut self, descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> Self {
        self.descriptors.extend(descriptors);
        self
    }

    /// Returns once the program is running. The caller must [`reap`] it.
    pub(crate) fn start(&self) -> Result<Pid, Failure> {
        assert!(self.descriptors.len() <= MAX_DESCRIPTORS);
        let pointers =
            |list: &[CString]| -> Vec<_> { list.iter().map(|s| s.as_ptr()).chain([std::ptr::null()]).collect() };
        let mut descriptors = [-1; MAX_DESCRIPTORS];
        for (slot, descriptor) in descriptors.iter_mut().zip(&self.descriptors) {
            *slot = descriptor.as_raw_fd();
        }
        let plan = child::Plan {
            launch: self,
            arguments: &pointers(&self.arguments),
            environment: &pointers(&self.environment),
            descriptors,
        };
        match child::start(&plan)? {
            (pid, None) => Ok(pid),
            (pid, Some((step, errno))) => {
                reap(pid);
                Err(Failure { step, error: io::Error::from_raw_os_error(errno) })
            }
        }
    }
}

/// Waits for a child to end and releases its id. Returns whether it exited with 0.
pub(crate) fn reap(pid: Pid) -> bool {
    loop {
        match rustix::process::waitpid(Some(pid), WaitOptions::empty()) {
            Err(Errno::INTR) => {}
            result => return matches!(result, Ok(Some((_, status))) if status.exit_status() == Some(0)),
        }
    }
}

/// Runs `work` on a thread of its own, which outlasts any runtime and never delays its shutdown.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("sandbox-host".into()).stack_size(256 * 1024).spawn(work).map(drop)
}

pub(crate) fn null() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/null")
}

/// The reading and the writing end of a pipe.
pub(crate) fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}
