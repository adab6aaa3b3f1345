//! Starts a command's first process without copying the worker's address space.

use std::ffi::{c_char, c_int, c_void};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;

use super::lookup::{Base, Lookup, value_of};
use super::{Progress, failure::Failure};
use crate::sys::{self, Pid};
use crate::wire::{Spawn, Step};

/// A script's text is kept out of every argument list, where `ps` would show it and `pkill -f` would match it.
/// A short one travels in a variable that the shell at once stops exporting, a long one in a memory file.
const SCRIPT_VARIABLE: &[u8] = b"SANDBOX_SCRIPT= ";
const FROM_VARIABLE: &[u8] = b"__script=$SANDBOX_SCRIPT; unset SANDBOX_SCRIPT; eval \"$__script\"";
const FROM_FILE: &[u8] = b". /proc/self/fd/3";
const FILE_PREAMBLE: &[u8] = b"exec 3<&-; ";
const LONGEST_IN_VARIABLE: usize = 64 << 10;

const STACK: usize = 32 << 10;
/// `CLONE_VM | CLONE_VFORK | CLONE_PARENT_SETTID`
const CLONE_FLAGS: c_int = 0x100 | 0x4000 | 0x10_0000 | sys::SIGCHLD;

/// C strings, and the null-terminated array of pointers to them.
struct Strings {
    _bytes: Vec<u8>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(items: &[impl AsRef<[u8]>]) -> Result<Self, Failure> {
        let mut bytes = Vec::with_capacity(items.iter().map(|item| item.as_ref().len() + 1).sum());
        let mut offsets = Vec::with_capacity(items.len());
        for item in items.iter().map(AsRef::as_ref) {
            if item.contains(&0) {
                return Err(Failure::new(Step::Program, sys::EINVAL, b""));
            }
            offsets.push(bytes.len());
            bytes.extend_from_slice(item);
            bytes.push(0);
        }
        let pointers = offsets.iter().map(|at| bytes[*at..].as_ptr().cast()).chain([std::ptr::null()]).collect();
        Ok(Self { _bytes: bytes, pointers })
    }
}

/// All that the child needs, since it may not allocate, and where it leaves its answer.
struct Plan {
    descriptors: Vec<RawFd>,
    terminal: bool,
    directory: Strings,
    files: Strings,
    argv: Strings,
    env: Strings,
    /// The index of the last file that was tried.
    tried: usize,
    failure: Option<(Step, i32)>,
}

pub(super) struct Launcher<'a> {
    base: &'a Base,
    lookup: Lookup,
    missed: Vec<Vec<u8>>,
    stack: Vec<u128>,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(base: &'a Base) -> Self {
        Self { base, lookup: Lookup::new(), missed: Vec::new(), stack: Vec::with_capacity(STACK / size_of::<u128>()) }
    }

    pub(super) fn start(&mut self, command: &Spawn, stdio: &[OwnedFd], progress: &Progress) -> Result<Pid, Failure> {
        let no_resources = |errno| Failure::new(Step::Resources, errno, b"");
        if stdio.len() != 3 {
            return Err(no_resources(sys::EAGAIN));
        }
        let mut descriptors: Vec<RawFd> = stdio.iter().map(AsRawFd::as_raw_fd).collect();
        let mut env = overlay(&self.base.env, &command.env);
        let mut argv = command.argv.clone();
        let (script_variable, shell_variable, script_file);
        if let Some(script) = command.script {
            let shell = self.base.shell.as_deref().ok_or_else(|| Failure::new(Step::Shell, sys::ENOENT, b""))?;
            let loader = if script.len() <= LONGEST_IN_VARIABLE {
                script_variable = [SCRIPT_VARIABLE, script].concat();
                env.retain(|entry| name(entry) != name(SCRIPT_VARIABLE));
                env.push(&script_variable);
                FROM_VARIABLE
            } else {
                script_file = memory_file(script).map_err(|error| no_resources(sys::code(&error)))?;
                descriptors.push(script_file.as_raw_fd());
                FROM_FILE
            };
            // Without this variable bash loads the name service to look the user up.
            if value_of(env.iter().copied(), b"SHELL=").is_none() {
                shell_variable = [b"SHELL=", shell].concat();
                env.push(&shell_variable);
            }
            let short_name = shell.rsplit(|byte| *byte == b'/').next().unwrap_or(shell);
            argv = vec![shell, b"-c", loader, short_name];
        }
        let program = argv.first().copied().unwrap_or_default();
        let mut files = self.lookup.files(program, value_of(env.iter().copied(), b"PATH="));
        let mut plan = Plan {
            descriptors,
            terminal: command.terminal.is_some(),
            directory: Strings::new(&[command.directory])?,
            files: Strings::new(&files)?,
            argv: Strings::new(&argv)?,
            env: Strings::new(&env)?,
            tried: 0,
            failure: None,
        };
        let stack = self.stack.spare_capacity_mut().as_mut_ptr_range().end;
        // SAFETY: the child has a stack of its own and only makes system calls, and this process is suspended until
        // the child has executed or exited, so `plan` is never used by both.
        let pid =
            unsafe { sys::clone(child, stack.cast(), CLONE_FLAGS, (&raw mut plan).cast(), progress.pid.as_ptr()) };
        if pid < 0 {
            return Err(no_resources(sys::errno()));
        }
        if let Some((step, errno)) = plan.failure {
            sys::wait(pid, &AtomicI32::new(0), 0, &mut sys::Usage::default());
            return Err(Failure::new(step, errno, b""));
        }
        files.truncate(plan.tried);
        self.missed = files;
        Ok(pid)
    }

    /// Examines the last search's misses, now that nobody is waiting.
    pub(super) fn learn(&mut self) {
        self.missed.drain(..).for_each(|file| self.lookup.note_miss(file));
    }
}

fn name(entry: &[u8]) -> &[u8] {
    &entry[..entry.iter().position(|byte| *byte == b'=').unwrap_or(entry.len())]
}

/// The last entry for each name.
fn overlay<'a>(base: &'a [Vec<u8>], changes: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let mut by_name = std::collections::BTreeMap::new();
    for entry in base.iter().map(Vec::as_slice).chain(changes.iter().copied()) {
        by_name.insert(name(entry), entry);
    }
    by_name.into_values().collect()
}

fn memory_file(script: &[u8]) -> std::io::Result<std::fs::File> {
    let mut file = std::fs::File::from(sys::memory_file()?);
    file.write_all(FILE_PREAMBLE)?;
    file.write_all(script)?;
    Ok(file)
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `start` passes its plan and is suspended meanwhile.
    let plan = unsafe { &mut *plan.cast::<Plan>() };
    plan.failure = Some(execute(plan));
    sys::_exit(127)
}

/// Returns only if the program could not be executed.
fn execute(plan: &mut Plan) -> (Step, i32) {
    sys::setsid();
    // SAFETY: the descriptor table is this process's own copy, and every pointer is to a live `Strings`.
    unsafe {
        for (number, fd) in (0..).zip(&plan.descriptors) {
            if sys::dup2(*fd, number) < 0 {
                return (Step::Resources, sys::errno());
            }
        }
        if plan.terminal && sys::ioctl(0, sys::TIOCSCTTY, std::ptr::null()) < 0 {
            return (Step::Resources, sys::errno());
        }
        if sys::chdir(plan.directory.pointers[0]) < 0 {
            return (Step::Directory, sys::errno());
        }
        sys::block_signals(0);
        let mut reason = sys::ENOENT;
        for (index, file) in plan.files.pointers.iter().take_while(|file| !file.is_null()).enumerate() {
            // The parent reads this after a call that does not return.
            (&raw mut plan.tried).write_volatile(index);
            sys::execve(*file, plan.argv.pointers.as_ptr(), plan.env.pointers.as_ptr());
            match sys::errno() {
                sys::ENOENT | sys::ENOTDIR => {}
                // A folder on `PATH` that cannot be entered does not make a missing program a forbidden one.
                sys::EACCES if plan.files.pointers.len() > 2 && sys::access(*file, 0) < 0 => {}
                sys::EACCES => reason = sys::EACCES,
                other => return (Step::Program, other),
            }
        }
        (Step::Program, reason)
    }
}
