//! The system calls that `std` lacks, for 64-bit x86 and Arm with glibc or musl.

use std::ffi::{CString, c_char, c_int, c_long, c_ulong, c_void};
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::ptr::{null, null_mut};

pub(crate) type Pid = i32;

pub(crate) const ENOENT: i32 = 2;
pub(crate) const EINTR: i32 = 4;
pub(crate) const EAGAIN: i32 = 11;
pub(crate) const EACCES: i32 = 13;
pub(crate) const EEXIST: i32 = 17;
pub(crate) const ENOTDIR: i32 = 20;
pub(crate) const EINVAL: i32 = 22;
pub(crate) const ELOOP: i32 = 40;
pub(crate) const ECONNREFUSED: i32 = 111;
const EINPROGRESS: i32 = 115;

pub(crate) const SIGKILL: i32 = 9;
pub(crate) const SIGPIPE: i32 = 13;
pub(crate) const SIGTERM: i32 = 15;
pub(crate) const SIGCHLD: i32 = 17;
pub(crate) const SIGCONT: i32 = 18;

pub(crate) const WNOHANG: c_int = 1;
pub(crate) const WUNTRACED: c_int = 2;
/// `__WALL`: also children that were cloned with an exit signal other than `SIGCHLD`.
const WALL: c_int = 0x4000_0000;

pub(crate) const POLLIN: i16 = 1;
pub(crate) const POLLOUT: i16 = 4;

const ARM: bool = cfg!(target_arch = "aarch64");
pub(crate) const O_NOCTTY: c_int = 0o400;
pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_NOFOLLOW: c_int = if ARM { 0o100000 } else { 0o400000 };
pub(crate) const O_TMPFILE: c_int = 0o20000000 | if ARM { 0o40000 } else { 0o200000 };
const O_CLOEXEC: c_int = 0o2000000;

pub(crate) const PR_SET_PDEATHSIG: c_int = 1;
pub(crate) const PR_SET_DUMPABLE: c_int = 4;
pub(crate) const PR_SET_SECCOMP: c_int = 22;
pub(crate) const PR_SET_CHILD_SUBREAPER: c_int = 36;
pub(crate) const PR_SET_NO_NEW_PRIVS: c_int = 38;

pub(crate) const RLIMIT_NPROC: c_int = 6;
pub(crate) const RLIMIT_NOFILE: c_int = 7;
pub(crate) const TIOCSCTTY: c_long = 0x540E;
const SOL_SOCKET: c_int = 1;
const MSG_NOSIGNAL: c_int = 0x4000;
const SCM_RIGHTS: c_int = 1;
const SYS_IOCTL: c_long = if ARM { 29 } else { 16 };
const SYS_RT_SIGACTION: c_long = if ARM { 134 } else { 13 };
const SYS_RT_SIGPROCMASK: c_long = if ARM { 135 } else { 14 };
const SYS_SIGNALFD4: c_long = if ARM { 74 } else { 289 };
const SYS_MEMFD_CREATE: c_long = if ARM { 279 } else { 319 };
const SYS_CLOSE_RANGE: c_long = 436;

#[repr(C)]
pub(crate) struct PollFd {
    pub(crate) fd: RawFd,
    pub(crate) events: i16,
    pub(crate) revents: i16,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct Usage {
    times: [[i64; 2]; 2],
    peak_kib: i64,
    rest: [i64; 29],
}

impl Usage {
    pub(crate) fn cpu_micros(&self) -> u64 {
        self.times.iter().map(|[seconds, micros]| (seconds * 1_000_000 + micros) as u64).sum()
    }

    pub(crate) fn peak_bytes(&self) -> u64 {
        self.peak_kib as u64 * 1024
    }
}

#[repr(C)]
struct MessageHeader {
    name: [usize; 2],
    vectors: *const [usize; 2],
    vector_count: usize,
    control: *mut Rights,
    control_length: usize,
    flags: usize,
}

#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    descriptors: [RawFd; 4],
}
const RIGHTS_HEADER: usize = 16;

unsafe extern "C" {
    pub(crate) safe fn _exit(status: c_int) -> !;
    pub(crate) safe fn getgid() -> u32;
    pub(crate) safe fn getpgid(pid: Pid) -> Pid;
    pub(crate) safe fn getpid() -> Pid;
    pub(crate) safe fn getpriority(which: c_int, who: u32) -> c_int;
    pub(crate) safe fn getuid() -> u32;
    pub(crate) safe fn kill(pid: Pid, signal: c_int) -> c_int;
    pub(crate) safe fn setsid() -> Pid;
    pub(crate) safe fn shutdown(fd: RawFd, how: c_int) -> c_int;
    pub(crate) safe fn getrlimit(resource: c_int, limit: &mut [u64; 2]) -> c_int;
    pub(crate) safe fn setrlimit(resource: c_int, limit: &[u64; 2]) -> c_int;
    pub(crate) fn access(path: *const c_char, mode: c_int) -> c_int;
    pub(crate) fn chdir(path: *const c_char) -> c_int;
    pub(crate) fn clone(
        run: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        arg: *mut c_void,
        ...
    ) -> Pid;
    pub(crate) fn dup2(old: RawFd, new: RawFd) -> c_int;
    pub(crate) fn execve(path: *const c_char, argv: *const *const c_char, env: *const *const c_char) -> c_int;
    pub(crate) fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int;
    pub(crate) fn mmap(
        at: *mut c_void,
        length: usize,
        access: c_int,
        flags: c_int,
        fd: RawFd,
        offset: i64,
    ) -> *mut c_void;
    pub(crate) fn munmap(address: *mut c_void, length: usize) -> c_int;
    pub(crate) fn prctl(option: c_int, ...) -> c_int;
    fn close(fd: RawFd) -> c_int;
    fn connect(fd: RawFd, address: *const c_void, length: u32) -> c_int;
    fn fcntl(fd: RawFd, command: c_int, ...) -> c_int;
    #[link_name = "fork"]
    fn raw_fork() -> Pid;
    fn getsockopt(fd: RawFd, level: c_int, name: c_int, value: *mut c_void, length: *mut u32) -> c_int;
    fn linkat(from_dir: RawFd, from: *const c_char, to_dir: RawFd, to: *const c_char, flags: c_int) -> c_int;
    fn pipe2(fds: *mut RawFd, flags: c_int) -> c_int;
    #[link_name = "poll"]
    fn raw_poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    #[link_name = "read"]
    fn raw_read(fd: RawFd, buffer: *mut c_void, length: usize) -> isize;
    fn recvmsg(fd: RawFd, message: *mut MessageHeader, flags: c_int) -> isize;
    fn sendmsg(fd: RawFd, message: *const MessageHeader, flags: c_int) -> isize;
    fn utimensat(folder: RawFd, path: *const c_char, times: *const [[i64; 2]; 2], flags: c_int) -> c_int;
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> RawFd;
    fn statfs(path: *const c_char, out: *mut [u64; 15]) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn wait4(pid: Pid, status: *mut c_int, flags: c_int, usage: *mut Usage) -> Pid;
    #[link_name = "write"]
    fn raw_write(fd: RawFd, buffer: *const c_void, length: usize) -> isize;
}

pub(crate) fn errno() -> i32 {
    code(&Error::last_os_error())
}

pub(crate) fn code(error: &Error) -> i32 {
    error.raw_os_error().unwrap_or(EINVAL)
}

/// Whether a call on a non-blocking descriptor should be tried again when `poll` says so.
pub(crate) fn later(error: &Error) -> bool {
    matches!(code(error), EAGAIN | EINTR)
}

fn checked(value: isize) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::last_os_error())
}

/// Takes ownership of a descriptor that a call has just returned.
///
/// # Safety
/// `fd` is negative, or open and owned by nothing else.
unsafe fn owned(fd: c_long) -> Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(fd as isize).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

pub(crate) fn fork() -> Result<Pid> {
    // SAFETY: the guest has one thread, so the child inherits no lock that another holds.
    checked(unsafe { raw_fork() } as isize).map(|pid| pid as Pid)
}

/// Returns the child's pid, 0 if none is ready, or -1 if there is none. The kernel itself writes `status`.
pub(crate) fn wait(pid: Pid, status: &std::sync::atomic::AtomicI32, flags: c_int, usage: &mut Usage) -> Pid {
    loop {
        // SAFETY: both pointers are to live memory of the size that the kernel writes.
        let reaped = unsafe { wait4(pid, status.as_ptr(), flags | WALL, usage) };
        if reaped >= 0 || errno() != EINTR {
            return reaped;
        }
    }
}

/// An interrupted call returns with nothing ready.
pub(crate) fn poll(fds: &mut [PollFd], timeout_millis: c_int) {
    // SAFETY: the pointer and count are a slice's.
    unsafe { raw_poll(fds.as_mut_ptr(), fds.len() as c_ulong, timeout_millis) };
}

/// Appends at most `limit` bytes, without zeroing the room first.
pub(crate) fn read(fd: &impl AsRawFd, into: &mut Vec<u8>, limit: usize) -> Result<usize> {
    into.reserve(limit);
    // SAFETY: there is room for `limit` bytes, and the kernel initialises as many as it reports.
    unsafe {
        let count = checked(raw_read(fd.as_raw_fd(), into.spare_capacity_mut().as_mut_ptr().cast(), limit))?;
        into.set_len(into.len() + count);
        Ok(count)
    }
}

pub(crate) fn write(fd: &impl AsRawFd, bytes: &[u8]) -> Result<usize> {
    // SAFETY: the pointer and length are a slice's.
    checked(unsafe { raw_write(fd.as_raw_fd(), bytes.as_ptr().cast(), bytes.len()) })
}

/// Sends bytes with up to four descriptors over a Unix socket.
pub(crate) fn send_with(socket: &impl AsRawFd, bytes: &[u8], fds: &[RawFd]) -> Result<usize> {
    let length = RIGHTS_HEADER + size_of_val(fds);
    let mut rights = Rights { length, level: SOL_SOCKET, kind: SCM_RIGHTS, descriptors: [0; 4] };
    rights.descriptors[..fds.len()].copy_from_slice(fds);
    let message = MessageHeader {
        name: [0; 2],
        vectors: &[bytes.as_ptr() as usize, bytes.len()],
        vector_count: 1,
        control: if fds.is_empty() { null_mut() } else { &raw mut rights },
        control_length: if fds.is_empty() { 0 } else { length.next_multiple_of(8) },
        flags: 0,
    };
    // SAFETY: the header points at `bytes` and `rights`, which outlive the call.
    checked(unsafe { sendmsg(socket.as_raw_fd(), &message, MSG_NOSIGNAL) })
}

/// Like [`read`], and appends the descriptors that came along.
pub(crate) fn receive_with(
    socket: &impl AsRawFd,
    into: &mut Vec<u8>,
    limit: usize,
    fds: &mut Vec<OwnedFd>,
) -> Result<usize> {
    const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
    into.reserve(limit);
    let mut rights = Rights { length: 0, level: 0, kind: 0, descriptors: [0; 4] };
    let mut message = MessageHeader {
        name: [0; 2],
        vectors: &[into.spare_capacity_mut().as_mut_ptr() as usize, limit],
        vector_count: 1,
        control: &raw mut rights,
        control_length: size_of::<Rights>(),
        flags: 0,
    };
    // SAFETY: the header points at room for `limit` bytes and at `rights`. The kernel initialises as many bytes as it
    // reports, and the descriptors that it lists are new.
    unsafe {
        let count = checked(recvmsg(socket.as_raw_fd(), &mut message, MSG_CMSG_CLOEXEC))?;
        into.set_len(into.len() + count);
        if (rights.level, rights.kind) == (SOL_SOCKET, SCM_RIGHTS) {
            let received = &rights.descriptors[..(rights.length - RIGHTS_HEADER) / size_of::<RawFd>()];
            fds.extend(received.iter().map(|fd| OwnedFd::from_raw_fd(*fd)));
        }
        Ok(count)
    }
}

/// Returns the reading and the writing end.
pub(crate) fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    let mut fds = [0; 2];
    // SAFETY: the kernel writes two new descriptors.
    unsafe {
        checked(pipe2(fds.as_mut_ptr(), O_CLOEXEC) as isize)?;
        Ok((OwnedFd::from_raw_fd(fds[0]), OwnedFd::from_raw_fd(fds[1])))
    }
}

pub(crate) fn set_nonblocking(fd: &impl AsRawFd) {
    // SAFETY: F_SETFL takes an integer.
    unsafe { fcntl(fd.as_raw_fd(), 4, O_NONBLOCK) };
}

/// Asks for a pipe of this size. Anything else, or a user over the quota, is left as it is.
pub(crate) fn grow_pipe(fd: &impl AsRawFd, size: usize) {
    // SAFETY: F_SETPIPE_SZ takes an integer.
    unsafe { fcntl(fd.as_raw_fd(), 1031, size as c_int) };
}

/// A close-on-exec copy of a descriptor, numbered 3 or more.
pub(crate) fn duplicate(fd: RawFd) -> Result<OwnedFd> {
    // SAFETY: F_DUPFD_CLOEXEC takes an integer and returns a new descriptor.
    unsafe { owned(fcntl(fd, 1030, 3).into()) }
}

/// Takes a descriptor that the guest was started with.
pub(crate) fn inherit(fd: RawFd) -> Result<OwnedFd> {
    let copy = duplicate(fd)?;
    // SAFETY: the command line names each inherited descriptor once, and nothing else owns it.
    unsafe { close(fd) };
    Ok(copy)
}

/// Closes every descriptor from `first` on.
///
/// # Safety
/// Their owners are never used or dropped again.
pub(crate) unsafe fn close_from(first: RawFd) {
    // SAFETY: the caller's promise.
    unsafe {
        if syscall(SYS_CLOSE_RANGE, first as c_long, c_long::from(u32::MAX), 0 as c_long) == 0 {
            return;
        }
        // Kernels before 5.9, and older seccomp profiles, lack the call.
        let open: Vec<RawFd> = match std::fs::read_dir("/proc/self/fd") {
            Ok(entries) => entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect(),
            Err(_) => (first..1 << 16).collect(),
        };
        for fd in open.into_iter().filter(|fd| *fd >= first) {
            close(fd);
        }
    }
}

/// # Safety
/// `argument` is what `request` expects.
pub(crate) unsafe fn ioctl(fd: RawFd, request: c_long, argument: *const c_void) -> c_long {
    // SAFETY: the caller's promise.
    unsafe { syscall(SYS_IOCTL, c_long::from(fd), request, argument) }
}

/// How many bytes wait in a pipe.
pub(crate) fn readable(fd: &impl AsRawFd) -> usize {
    let mut count: c_int = 0;
    // SAFETY: FIONREAD writes an integer.
    unsafe { ioctl(fd.as_raw_fd(), 0x541B, (&raw mut count).cast()) };
    count as usize
}

pub(crate) fn resize_terminal(master: &impl AsRawFd, rows: u16, columns: u16) {
    // SAFETY: TIOCSWINSZ reads four shorts.
    unsafe { ioctl(master.as_raw_fd(), 0x5414, [rows, columns, 0, 0].as_ptr().cast()) };
}

/// Returns a new terminal's master, which does not block, and its slave.
pub(crate) fn open_terminal() -> Result<(OwnedFd, OwnedFd)> {
    use std::os::unix::fs::OpenOptionsExt;
    let open = |path: &str, flags| std::fs::File::options().read(true).write(true).custom_flags(flags).open(path);
    let master = open("/dev/ptmx", O_NOCTTY | O_NONBLOCK)?;
    let mut number: c_int = 0;
    // SAFETY: TIOCSPTLCK reads an integer, and TIOCGPTN writes one.
    unsafe {
        checked(ioctl(master.as_raw_fd(), 0x4004_5431, (&raw const number).cast()) as isize)?;
        checked(ioctl(master.as_raw_fd(), 0x8004_5430, (&raw mut number).cast()) as isize)?;
    }
    Ok((master.into(), open(&format!("/dev/pts/{number}"), O_NOCTTY)?.into()))
}

/// The set that holds these signals.
pub(crate) fn signal_set(signals: &[i32]) -> u64 {
    signals.iter().fold(0, |set, signal| set | 1 << (signal - 1))
}

/// Blocks exactly the signals in `set`.
pub(crate) fn block_signals(set: u64) {
    // SAFETY: SIG_SETMASK reads the kernel's eight-byte set.
    unsafe { syscall(SYS_RT_SIGPROCMASK, 2 as c_long, &raw const set, null::<u64>(), 8 as c_long) };
}

/// Undoes what the guest's parent ignored, which would otherwise be inherited by every command.
pub(crate) fn default_signals() {
    for signal in 1..=64 as c_long {
        // SAFETY: a zeroed action is SIG_DFL, and four words cover the kernel's structure.
        unsafe { syscall(SYS_RT_SIGACTION, signal, [0u64; 4].as_ptr(), null::<u64>(), 8 as c_long) };
    }
}

pub(crate) fn signal_descriptor(set: u64) -> Result<OwnedFd> {
    let flags = c_long::from(O_CLOEXEC | O_NONBLOCK);
    // SAFETY: the call reads the eight-byte set and returns a new descriptor.
    unsafe { owned(syscall(SYS_SIGNALFD4, -1 as c_long, &raw const set, 8 as c_long, flags)) }
}

/// Left alone, glibc raises these thresholds after one large script and then keeps that much memory for good.
pub(crate) fn limit_idle_heap() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        let (trim_threshold, mmap_threshold) = (-1, -3);
        mallopt(trim_threshold, 768 << 10);
        mallopt(mmap_threshold, 640 << 10);
    }
}

pub(crate) fn memory_file() -> Result<OwnedFd> {
    // SAFETY: the name is a C string, and the call returns a new descriptor.
    unsafe { owned(syscall(SYS_MEMFD_CREATE, c"script".as_ptr(), 1 as c_long)) }
}

pub(crate) fn set_flag(option: c_int, value: c_ulong) -> bool {
    // SAFETY: the options that the guest passes here take one integer.
    unsafe { prctl(option, value, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) == 0 }
}

/// The pid (0 if it is in no namespace under ours) and uid at the other end of a Unix socket.
pub(crate) fn peer(socket: &impl AsRawFd) -> Option<(Pid, u32)> {
    let (mut credentials, mut length) = ([0u32; 3], 12);
    // SAFETY: SO_PEERCRED writes at most `length` bytes.
    let status =
        unsafe { getsockopt(socket.as_raw_fd(), SOL_SOCKET, 17, credentials.as_mut_ptr().cast(), &mut length) };
    (status == 0).then_some((credentials[0] as Pid, credentials[1]))
}

/// Begins a connection to a port on the IPv4 or IPv6 loopback address.
pub(crate) fn connect_loopback(port: u16, v6: bool) -> Result<std::net::TcpStream> {
    let (family, length): (u16, u32) = if v6 { (10, 28) } else { (2, 16) };
    let mut address = [0u8; 28];
    address[..2].copy_from_slice(&family.to_ne_bytes());
    address[2..4].copy_from_slice(&port.to_be_bytes());
    if v6 {
        address[23] = 1;
    } else {
        address[4..8].copy_from_slice(&[127, 0, 0, 1]);
    }
    // SAFETY: `socket` returns a new descriptor, and `address` holds `length` bytes.
    unsafe {
        let fd = owned(socket(family.into(), 1 | O_NONBLOCK | O_CLOEXEC, 0).into())?;
        match checked(connect(fd.as_raw_fd(), address.as_ptr().cast(), length) as isize) {
            Err(error) if code(&error) != EINPROGRESS => Err(error),
            _ => Ok(fd.into()),
        }
    }
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_encoded_bytes()).map_err(|_| Error::from_raw_os_error(EINVAL))
}

/// Checks the permissions in `mode`, which are the bits of `rwx`.
pub(crate) fn check_access(path: &Path, mode: c_int) -> Result<()> {
    // SAFETY: the path ends in a NUL.
    checked(unsafe { access(c_path(path)?.as_ptr(), mode) } as isize).map(drop)
}

/// Sets the time of the last change, of a link itself if the path is one.
pub(crate) fn set_modified(path: &Path, seconds: i64) -> Result<()> {
    let (working_directory, no_follow) = (-100, 0x100);
    // SAFETY: the path ends in a NUL, and the call reads two `timespec`s.
    checked(unsafe { utimensat(working_directory, c_path(path)?.as_ptr(), &[[seconds, 0]; 2], no_follow) } as isize)
        .map(drop)
}

/// Gives a name to a file that was opened with `O_TMPFILE`.
pub(crate) fn link_anonymous(file: &impl AsRawFd, name: &Path) -> Result<()> {
    let name = c_path(name)?;
    let (from, working_directory, follow) = (format!("/proc/self/fd/{}\0", file.as_raw_fd()), -100, 0x400);
    // SAFETY: both paths end in a NUL.
    let status = unsafe { linkat(working_directory, from.as_ptr().cast(), working_directory, name.as_ptr(), follow) };
    checked(status as isize).map(drop)
}

/// Whether the root is a container's image, mounted read-only: files that nobody can change.
pub(crate) fn root_is_frozen() -> bool {
    const OVERLAY: u64 = 0x794c_7630;
    const FUSE: u64 = 0x6573_5546;
    let mut fields = [0; 15];
    // SAFETY: `struct statfs` is fifteen words, of which the first is the type and the eleventh the mount's flags.
    unsafe { statfs(c"/".as_ptr(), &mut fields) == 0 && matches!(fields[0], OVERLAY | FUSE) && fields[10] & 1 == 1 }
}
