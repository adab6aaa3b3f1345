//! What protects the guest from commands that run under its own uid, and the test that it really does.

use std::ffi::c_ulong;
use std::fs;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicI32;

use crate::sys::{self, Pid};

const SUBREAPER: u8 = 1;
const DESCRIPTORS: u8 = 2;
const CREDENTIALS: u8 = 4;

/// Hardens this process and returns what does not hold for it. If `proven`, the checks that fork are left out.
pub(crate) fn harden_and_test(proven: bool) -> Vec<&'static [u8]> {
    sys::set_flag(sys::PR_SET_DUMPABLE, 0);
    sys::set_flag(sys::PR_SET_CHILD_SUBREAPER, 1);
    let own = sys::getpid();
    let filtered = sys::set_flag(sys::PR_SET_NO_NEW_PRIVS, 1) && forbid_prlimit(own);
    let own_proc = fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*own.to_string());
    let passed = if proven { SUBREAPER | DESCRIPTORS | CREDENTIALS } else { in_child(|| probe(own)) };
    let checks = [
        (own == 1, "the guest is not PID 1"),
        (own_proc, "/proc does not show the sandbox's own processes"),
        (filtered, "seccomp is unavailable, so commands can lower the guest's resource limits"),
        (passed & SUBREAPER != 0, "a subreaper does not inherit orphans"),
        (passed & DESCRIPTORS != 0, "commands can open the guest's descriptors"),
        (passed & CREDENTIALS != 0, "a Unix socket does not tell who is at its other end"),
    ];
    checks.iter().filter(|(holds, _)| !holds).map(|(_, failure)| failure.as_bytes()).collect()
}

/// Returns the exit code of a child that runs `body`, or 0.
fn in_child(body: impl FnOnce() -> u8) -> u8 {
    let status = AtomicI32::new(0);
    match sys::fork() {
        Ok(0) => sys::_exit(body().into()),
        Ok(child) => drop(sys::wait(child, &status, 0, &mut sys::Usage::default())),
        Err(_) => {}
    }
    (status.into_inner() >> 8) as u8
}

/// Runs with a command's rights.
fn probe(guest: Pid) -> u8 {
    let mut passed = 0;
    sys::set_flag(sys::PR_SET_CHILD_SUBREAPER, 1);
    in_child(|| {
        let _ = sys::fork();
        0
    });
    if sys::wait(-1, &AtomicI32::new(0), 0, &mut sys::Usage::default()) > 0 {
        passed |= SUBREAPER;
    }
    if fs::read_link(format!("/proc/{guest}/fd/0")).is_err() {
        passed |= DESCRIPTORS;
    }
    if UnixStream::pair().is_ok_and(|(socket, _other)| sys::peer(&socket) == Some((sys::getpid(), sys::getuid()))) {
        passed |= CREDENTIALS;
    }
    // Where PID 1 is not immune, it is better to die before the handshake than under somebody's command.
    if guest == 1 && passed == SUBREAPER | DESCRIPTORS | CREDENTIALS {
        sys::kill(guest, sys::SIGKILL);
    }
    passed
}

/// `prlimit` works on any process of the same user, and a limit of no descriptors would disable the guest.
fn forbid_prlimit(guest: Pid) -> bool {
    #[repr(C)]
    struct Instruction(u16, u8, u8, u32);
    #[repr(C)]
    struct Program(u16, *const Instruction);

    let load = |offset| Instruction(0x20, 0, 0, offset);
    let equals = |value, skip_if_so, skip_if_not| Instruction(0x15, skip_if_so, skip_if_not, value);
    let answer = |action| Instruction(0x06, 0, 0, action);
    // The call's number differs for the 32-bit programs that the same kernel runs.
    let (architecture, native, compatible) =
        if cfg!(target_arch = "aarch64") { (0xC000_00B7, 261, 369) } else { (0xC000_003E, 302, 340) };
    let filter = [
        load(4),
        equals(architecture, 0, 3),
        load(0),
        equals(native, 3, 0),
        equals(native | 0x4000_0000, 2, 5), // x32
        load(0),
        equals(compatible, 0, 3),
        load(16), // The low half of the first argument.
        equals(guest as u32, 0, 1),
        answer(0x0005_0001), // EPERM
        answer(0x7fff_0000), // Allow.
    ];
    let program = Program(filter.len() as u16, filter.as_ptr());
    // SAFETY: SECCOMP_MODE_FILTER reads a `sock_fprog`, whose instructions outlive the call.
    unsafe { sys::prctl(sys::PR_SET_SECCOMP, 2 as c_ulong, &raw const program) == 0 }
}
