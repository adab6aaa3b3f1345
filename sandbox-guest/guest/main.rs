//! The guest: a sandbox's PID 1, which serves commands, files and sockets over byte streams.
//!
//! `build.rs` compiles this program with a bare `rustc` call, so it may use nothing but `std` and the C library.

// Without Rust's start-up code the program is smaller, and no signal is ignored behind its back.
#![cfg_attr(all(target_os = "linux", not(test)), no_main)]

#[cfg(target_os = "linux")]
#[path = "../src/wire.rs"]
#[allow(unreachable_pub, reason = "the library exports the same file")]
mod wire;

#[cfg(target_os = "linux")]
mod buffer;
#[cfg(target_os = "linux")]
mod defence;
#[cfg(target_os = "linux")]
mod options;
#[cfg(target_os = "linux")]
mod probe;
#[cfg(target_os = "linux")]
mod relay;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
mod sys;
#[cfg(target_os = "linux")]
mod worker;

#[cfg(target_os = "linux")]
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main(count: std::ffi::c_int, arguments: *const *const std::ffi::c_char) -> std::ffi::c_int {
    use std::io::Write;

    let arguments: Vec<&str> = (1..count as usize)
        // SAFETY: the C runtime passes `count` strings that live as long as the process.
        .map(|index| unsafe { std::ffi::CStr::from_ptr(*arguments.add(index)) }.to_str().unwrap_or("?"))
        .collect();
    let outcome = match arguments[..] {
        ["relay"] => relay::run(),
        ["companion"] => relay::accompany(),
        ["listen", port] => probe::listen(port),
        ["dial", address] => probe::dial(address),
        _ => options::Options::parse(&arguments).and_then(server::run),
    };
    let Err(reason) = outcome else { return 0 };
    let _ = std::io::stderr().write_all(["sandbox-guest: ", &reason, "\n"].concat().as_bytes());
    1
}

/// Stands in for the unwinder's stack walk, the only way into `std`'s reader of debug information. A stripped program
/// has no use for that reader, and without its 200 KB the guest fits in a Kubernetes ConfigMap.
#[cfg(no_backtraces)]
#[unsafe(no_mangle)]
extern "C" fn _Unwind_Backtrace(_visit: *const u8, _state: *mut u8) -> std::ffi::c_int {
    0
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!("sandbox-guest: this program runs only on Linux");
    std::process::ExitCode::FAILURE
}
