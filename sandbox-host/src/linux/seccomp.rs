//! The system-call filter, as a classic BPF program.
//!
//! It is a short deny-list: calls that reach past the other layers, and kernel interfaces that build tools do not
//! need. `sendto`, `recvfrom`, `bind` and stream socket pairs stay, because asyncio, multiprocessing, Node and cargo
//! use them to talk to themselves. The program is assembled here because one filter has to give two different errors
//! and reject the x32 numbers.

use libc::{c_int, c_long};

/// What the layer under the filter leaves for it to close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The sandbox has its own process, IPC and (unless open) network namespaces.
    Namespaced,
    /// The sandbox shares every namespace with the host.
    Shared { internet: bool, unix_sockets: bool },
}

/// One instruction, laid out as the kernel's `sock_filter`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: u32,
}

/// The audit number of this architecture, where the filter knows it.
const ARCH: Option<u32> = if cfg!(all(target_arch = "x86_64", target_pointer_width = "64")) {
    Some(0xC000_003E)
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some(0xC000_00B7)
} else if cfg!(target_arch = "riscv64") {
    Some(0xC000_00F3)
} else {
    None
};

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const DENY: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
/// Makes a library fall back to an older call, whose arguments the filter can see.
const ABSENT: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const X32_BIT: u32 = 0x4000_0000;
const SOCKET_TYPE_MASK: u32 = 0xF;
const SYS_OPEN_TREE_ATTR: c_long = 467;

const DENIED: &[c_long] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// A ring can make sockets unseen, and `clone3` keeps its flags in memory.
const MISSING: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
];

/// Without an IPC namespace these reach the objects of the user's other programs.
const HOST_IPC: &[c_long] = &[
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_msgctl,
    libc::SYS_msgget,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_shmget,
];

/// The filter for `scope`, or `None` on an architecture whose calling convention it does not know.
pub(crate) fn program(scope: Scope) -> Option<Vec<Instruction>> {
    let mut program = vec![plain(LOAD, ARCH_OFFSET), jump(IF_EQUAL, ARCH?, 1, 0), plain(RETURN, ABSENT)];
    program.extend([plain(LOAD, NUMBER_OFFSET), jump(IF_AT_LEAST, X32_BIT, 0, 1), plain(RETURN, ABSENT)]);
    program.extend(one_of(DENIED.iter().map(|&call| call as u32), DENY));
    program.extend(one_of(MISSING.iter().map(|&call| call as u32), ABSENT));

    // Every other namespace needs a capability, which only a new user namespace would give.
    let new_user = [argument(0), jump(IF_ANY_BIT, libc::CLONE_NEWUSER as u32, 0, 1), plain(RETURN, DENY)];
    program.extend(on_call(libc::SYS_clone, new_user));
    program.extend(on_call(libc::SYS_unshare, new_user));
    program
        .extend(on_call(libc::SYS_ioctl, when_argument(1, &[libc::TIOCSTI as c_int, libc::TIOCLINUX as c_int], DENY)));

    let mut families = Vec::new();
    let mut limits = reading_limits_is_allowed();
    // Lowering another process's limits would disable the guest, or the caller.
    limits.extend([argument(0), jump(IF_EQUAL, 0, 1, 0), plain(RETURN, DENY)]);
    match scope {
        Scope::Namespaced => families.extend([libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]),
        Scope::Shared { internet, unix_sockets } => {
            if internet {
                families.extend([libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]);
            }
            if unix_sockets {
                families.push(libc::AF_UNIX);
            }
            program.extend(on_call(libc::SYS_socketpair, socket_pairs(unix_sockets)));
            program.extend(one_of(HOST_IPC.iter().map(|&call| call as u32), DENY));
            program.extend(on_call(libc::SYS_kill, when_argument(0, &[-1], DENY)));
            // This limit marks a command's descendants, so that they can be found and stopped.
            let mark = [libc::RLIMIT_LOCKS as c_int];
            program.extend(on_call(libc::SYS_setrlimit, when_argument(0, &mark, DENY)));
            limits.extend(when_argument(1, &mark, DENY));
        }
    }
    program.extend(on_call(libc::SYS_prlimit64, limits));
    program.extend(on_call(libc::SYS_socket, unless_argument(0, &families)));
    program.push(plain(RETURN, ALLOW));
    Some(program)
}

/// The form in which bubblewrap reads a filter.
pub(crate) fn to_bytes(program: &[Instruction]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(program));
    for instruction in program {
        bytes.extend(instruction.code.to_ne_bytes());
        bytes.extend([instruction.if_true, instruction.if_false]);
        bytes.extend(instruction.operand.to_ne_bytes());
    }
    bytes
}

/// Allows `prlimit64` when both halves of the pointer to the new limit are zero.
fn reading_limits_is_allowed() -> Vec<Instruction> {
    let upper_half = plain(LOAD, argument(2).operand + 4);
    vec![argument(2), jump(IF_EQUAL, 0, 0, 3), upper_half, jump(IF_EQUAL, 0, 0, 1), plain(RETURN, ALLOW)]
}

/// One end of a datagram pair can still send to any named socket, so it needs what a plain Unix socket needs.
fn socket_pairs(unix_sockets: bool) -> Vec<Instruction> {
    let mut body = vec![argument(0), jump(IF_EQUAL, libc::AF_UNIX as u32, 1, 0), plain(RETURN, DENY)];
    if !unix_sockets {
        body.extend([argument(1), plain(AND, SOCKET_TYPE_MASK)]);
        body.extend(one_of([libc::SOCK_STREAM as u32, libc::SOCK_SEQPACKET as u32].into_iter(), ALLOW));
        body.push(plain(RETURN, DENY));
    }
    body
}

/// Runs `body` for one call, which is allowed if the body reaches its end.
fn on_call(call: c_long, body: impl IntoIterator<Item = Instruction>) -> Vec<Instruction> {
    let mut block: Vec<_> = body.into_iter().chain([plain(RETURN, ALLOW)]).collect();
    block.insert(0, jump(IF_EQUAL, call as u32, 0, block.len() as u8));
    block
}

fn when_argument(index: u32, values: &[c_int], verdict: u32) -> Vec<Instruction> {
    [argument(index)].into_iter().chain(one_of(values.iter().map(|&value| value as u32), verdict)).collect()
}

fn unless_argument(index: u32, allowed: &[c_int]) -> Vec<Instruction> {
    let mut body = when_argument(index, allowed, ALLOW);
    body.push(plain(RETURN, DENY));
    body
}

/// Returns `verdict` if the loaded word is one of `values`, and otherwise goes on.
fn one_of(values: impl ExactSizeIterator<Item = u32>, verdict: u32) -> Vec<Instruction> {
    let Some(last) = values.len().checked_sub(1) else { return Vec::new() };
    let tests = values.enumerate().map(|(at, value)| jump(IF_EQUAL, value, (last - at) as u8, u8::from(at == last)));
    tests.chain([plain(RETURN, verdict)]).collect()
}

/// Loads the lower half of an argument. The kernel ignores the upper half of an `int`, so the filter must too.
fn argument(index: u32) -> Instruction {
    plain(LOAD, 16 + 8 * index)
}

fn plain(code: u16, operand: u32) -> Instruction {
    jump(code, operand, 0, 0)
}

fn jump(code: u16, operand: u32, if_true: u8, if_false: u8) -> Instruction {
    Instruction { code, if_true, if_false, operand }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::*;

    const CLOSED: Scope = Scope::Shared { internet: false, unix_sockets: false };
    const OPEN: Scope = Scope::Shared { internet: true, unix_sockets: true };
    const HIGH: i64 = 1 << 32;

    fn run(scope: Scope, arch: u32, call: c_long, arguments: &[i64]) -> u32 {
        let mut words = vec![call as u32, arch, 0, 0];
        words.extend(arguments.iter().flat_map(|&value| [value as u32, (value >> 32) as u32]));
        words.resize(16, 0);
        let program = program(scope).unwrap();
        let (mut at, mut loaded) = (0, 0);
        loop {
            let step = program[at];
            let mut holds = false;
            match step.code {
                LOAD => loaded = words[step.operand as usize / 4],
                AND => loaded &= step.operand,
                IF_EQUAL => holds = loaded == step.operand,
                IF_AT_LEAST => holds = loaded >= step.operand,
                IF_ANY_BIT => holds = loaded & step.operand != 0,
                RETURN => return step.operand,
                code => panic!("unknown instruction {code}"),
            }
            at += 1 + usize::from(if holds { step.if_true } else { step.if_false });
        }
    }

    #[test]
    fn verdicts() {
        let (unix, locks) = (AF_UNIX.into(), RLIMIT_LOCKS as i64);
        let cases: &[(c_long, &[i64], [u32; 3])] = &[
            (SYS_read, &[], [ALLOW; 3]),
            (SYS_sendto, &[], [ALLOW; 3]),
            (SYS_ptrace, &[], [ALLOW; 3]),
            (SYS_add_key, &[], [DENY; 3]),
            (SYS_userfaultfd, &[], [DENY; 3]),
            (SYS_io_uring_setup, &[], [ABSENT; 3]),
            (SYS_clone3, &[], [ABSENT; 3]),
            (SYS_read | X32_BIT as c_long, &[], [ABSENT; 3]),
            (SYS_clone, &[(CLONE_VM | SIGCHLD).into()], [ALLOW; 3]),
            (SYS_clone, &[(CLONE_NEWUSER | SIGCHLD).into()], [DENY; 3]),
            (SYS_unshare, &[CLONE_NEWUSER.into()], [DENY; 3]),
            (SYS_ioctl, &[0, TIOCSTI as i64 | HIGH], [DENY; 3]),
            (SYS_ioctl, &[0, TIOCGWINSZ as i64], [ALLOW; 3]),
            (SYS_socket, &[AF_VSOCK.into()], [DENY; 3]),
            (SYS_socket, &[i64::from(AF_INET) | HIGH], [ALLOW, DENY, ALLOW]),
            (SYS_socket, &[unix], [ALLOW, DENY, ALLOW]),
            (SYS_socketpair, &[unix, (SOCK_STREAM | SOCK_CLOEXEC).into()], [ALLOW; 3]),
            (SYS_socketpair, &[unix, SOCK_SEQPACKET.into()], [ALLOW; 3]),
            (SYS_socketpair, &[unix, (SOCK_DGRAM | SOCK_CLOEXEC).into()], [ALLOW, DENY, ALLOW]),
            (SYS_socketpair, &[unix, SOCK_RAW.into()], [ALLOW, DENY, ALLOW]),
            (SYS_shmget, &[], [ALLOW, DENY, DENY]),
            (SYS_kill, &[-1], [ALLOW, DENY, DENY]),
            (SYS_kill, &[-7], [ALLOW; 3]),
            (SYS_prlimit64, &[1, 7, 0], [ALLOW; 3]),
            (SYS_prlimit64, &[1, 7, HIGH], [DENY; 3]),
            (SYS_prlimit64, &[0, 7, 8], [ALLOW; 3]),
            (SYS_prlimit64, &[0, locks, 0], [ALLOW; 3]),
            (SYS_prlimit64, &[0, locks, 8], [ALLOW, DENY, DENY]),
            (SYS_setrlimit, &[locks], [ALLOW, DENY, DENY]),
        ];
        for (call, arguments, expected) in cases {
            let found = [Scope::Namespaced, CLOSED, OPEN].map(|scope| run(scope, ARCH.unwrap(), *call, arguments));
            assert_eq!(&found, expected, "call {call} with {arguments:?}");
        }
    }

    #[test]
    fn calls_of_another_architecture_do_not_exist() {
        assert_eq!(run(Scope::Namespaced, 0x4000_0003, SYS_read, &[]), ABSENT);
    }
}
