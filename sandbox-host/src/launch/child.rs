//! The steps between making a process and executing its program.
//!
//! The child borrows the memory of a threaded parent. It may only make system calls: no allocation, lock or panic.

use std::io;

use libc::{c_char, c_int};
use rustix::process::Pid;

use super::{Launch, MAX_DESCRIPTORS, Step};

/// A launch in the form that the system calls take.
pub(super) struct Plan<'a> {
    pub(super) launch: &'a Launch<'a>,
    pub(super) arguments: &'a [*const c_char],
    pub(super) environment: &'a [*const c_char],
    pub(super) descriptors: [c_int; MAX_DESCRIPTORS],
}

/// The step that failed and its `errno`.
type Fault = (Step, c_int);

/// Makes the child without copying the address space: the calling thread sleeps until the child executes or exits.
#[cfg(target_os = "linux")]
pub(super) fn start(plan: &Plan<'_>) -> io::Result<(Pid, Option<Fault>)> {
    struct Shared<'a> {
        plan: &'a Plan<'a>,
        fault: Option<Fault>,
    }
    extern "C" fn enter(shared: *mut libc::c_void) -> c_int {
        // SAFETY: `shared` is the parent thread's live `Shared`, and that thread is suspended while this runs.
        let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
        shared.fault = Some(run(shared.plan, -1));
        127
    }

    const STACK_WORDS: usize = 4096;
    let mut stack = Vec::<u128>::with_capacity(STACK_WORDS);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let mut shared = Shared { plan, fault: None };
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own, and `CLONE_VFORK` keeps that and `shared` alive until it is done.
    let pid = with_signals_blocked(|| unsafe { libc::clone(enter, top.cast(), flags, (&raw mut shared).cast()) })?;
    Ok((pid, shared.fault))
}

/// Makes the child with `fork`, and learns of its failure through a pipe that a successful `execve` closes.
#[cfg(not(target_os = "linux"))]
pub(super) fn start(plan: &Plan<'_>) -> io::Result<(Pid, Option<Fault>)> {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    let (mut reader, low) = io::pipe()?;
    let writer = rustix::io::fcntl_dupfd_cloexec(low, MAX_DESCRIPTORS as c_int)?;
    // SAFETY: the child makes only system calls, and leaves through `execve` or `_exit`.
    let pid = with_signals_blocked(|| unsafe {
        let pid = libc::fork();
        if pid == 0 {
            let (step, errno) = run(plan, writer.as_raw_fd());
            libc::write(writer.as_raw_fd(), [step as u8, errno as u8].as_ptr().cast(), 2);
            libc::_exit(127);
        }
        pid
    })?;
    drop(writer);
    let mut report = [0; 2];
    let fault = reader.read_exact(&mut report).ok().map(|()| {
        let step = [Step::Directory, Step::Execute].into_iter().find(|step| *step as u8 == report[0]);
        (step.unwrap_or(Step::Prepare), report[1].into())
    });
    Ok((pid, fault))
}

/// Keeps the caller's signal handlers from running in the child before it has reset them.
fn with_signals_blocked(make_child: impl FnOnce() -> c_int) -> io::Result<Pid> {
    // SAFETY: a zeroed `sigset_t` is valid, and both sets outlive the calls that fill and read them.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let pid = Pid::from_raw(make_child().max(0)).ok_or_else(io::Error::last_os_error);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        pid
    }
}

/// Becomes the program, or returns why not. The descriptor `spare` stays open until then.
fn run(plan: &Plan<'_>, spare: c_int) -> Fault {
    let step = if prepare(plan, spare).is_none() {
        Step::Prepare
    // SAFETY: the directory is a live C string.
    } else if unsafe { libc::chdir(plan.launch.directory.as_ptr()) } != 0 {
        Step::Directory
    } else {
        // SAFETY: the program is a live C string, and both lists hold live C strings and end with a null pointer.
        unsafe { libc::execve(plan.launch.program.as_ptr(), plan.arguments.as_ptr(), plan.environment.as_ptr()) };
        Step::Execute
    };
    (step, io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}

fn prepare(plan: &Plan<'_>, spare: c_int) -> Option<()> {
    let count = plan.launch.descriptors.len();
    // SAFETY: these calls take plain numbers, or a pointer to a local that outlives them.
    unsafe {
        for signal in 1..=64 {
            libc::signal(signal, libc::SIG_DFL);
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        ok(libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut()))?;
        ok(libc::setsid())?;
        #[cfg(target_os = "linux")]
        confine(&plan.launch.linux)?;

        // A source may sit on another's destination, so all of them move out of the way first.
        let mut moved = plan.descriptors;
        for descriptor in moved.iter_mut().take(count) {
            *descriptor = libc::fcntl(*descriptor, libc::F_DUPFD_CLOEXEC, count as c_int);
            ok(*descriptor)?;
        }
        for (number, descriptor) in moved.into_iter().take(count).enumerate() {
            ok(libc::dup2(descriptor, number as c_int))?;
        }
        if plan.launch.terminal {
            ok(libc::ioctl(0, libc::TIOCSCTTY as _, 0))?;
        }
    }
    close_from(count as c_int, spare);
    Some(())
}

/// Closes what the caller left inheritable, because an open descriptor passes through every confinement.
fn close_from(first: c_int, spare: c_int) {
    // SAFETY: the child has its own descriptor table, and uses none of these again.
    unsafe {
        #[cfg(target_os = "linux")]
        if libc::syscall(libc::SYS_close_range, first, c_int::MAX, 0) == 0 {
            return;
        }
        for descriptor in (first..descriptor_table_size()).filter(|descriptor| *descriptor != spare) {
            libc::close(descriptor);
        }
    }
}

fn descriptor_table_size() -> c_int {
    // The limit can be a million, while the table is only as large as it has had to be.
    #[cfg(target_os = "macos")]
    {
        // SAFETY: without a buffer, the call only returns the size of the one that it would need.
        let bytes = unsafe { libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDLISTFDS, 0, std::ptr::null_mut(), 0) };
        if bytes > 0 {
            return bytes / libc::PROC_PIDLISTFD_SIZE;
        }
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.unwrap_or(u64::MAX).min(1 << 20) as c_int
}

#[cfg(target_os = "linux")]
fn confine(linux: &super::Linux<'_>) -> Option<()> {
    use std::os::fd::AsRawFd;

    use rustix::thread::{CapabilitySet, CapabilitySets};

    // SAFETY: every pointer is to a live value of the type that its call expects.
    unsafe {
        for cgroup in linux.cgroups {
            ok(libc::write(cgroup.as_raw_fd(), c"0".as_ptr().cast(), 1) as c_int)?;
        }
        if let Some((rlim_cur, rlim_max)) = linux.mark.map(|mark| mark.limits()) {
            ok(libc::setrlimit64(libc::RLIMIT_LOCKS, &libc::rlimit64 { rlim_cur, rlim_max }))?;
        }
        let Some((ruleset, filter)) = linux.confinement else { return Some(()) };
        // With `no_new_privs`, not even root gets its capabilities back from `execve`.
        let empty = CapabilitySet::empty();
        rustix::thread::set_no_new_privs(true).ok()?;
        rustix::thread::set_capabilities(
            None,
            CapabilitySets { effective: empty, permitted: empty, inheritable: empty },
        )
        .ok()?;
        ok(libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) as c_int)?;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
        ok(libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) as c_int)
    }
}

fn ok(result: c_int) -> Option<()> {
    (result >= 0).then_some(())
}
