//! Compiles the guest for each Linux target that is installed, and lists the results for `src/binary.rs`.
//!
//! A guest that cannot be compiled never fails the build: the backends say so when it is needed, with the reason.

use std::env;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const FLAGS: &str = "--edition=2024 --crate-name=sandbox_guest --cap-lints=allow \
    -Copt-level=z -Clto=fat -Ccodegen-units=1 -Cpanic=abort -Cstrip=symbols";
/// Position-dependent code is smaller, and has no relocations to dirty its pages.
/// Under `no_backtraces` the guest replaces a function of the unwinder, which the linker has to allow.
const STATIC: &str = "-Ctarget-feature=+crt-static -Crelocation-model=static --cfg=no_backtraces \
    -Clink-arg=-zmuldefs";
/// Needs no C toolchain, so it also works on a Mac.
const SELF_CONTAINED: &str = "-Clinker=rust-lld -Clink-self-contained=yes";

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn rustc() -> Command {
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
}

/// The folder of a target's standard library, if it is installed.
fn library(target: &str) -> Option<PathBuf> {
    let output = rustc().args(["--print=target-libdir", "--target", target]).output().ok()?;
    Some(PathBuf::from(String::from_utf8(output.stdout).ok()?.trim_end())).filter(|folder| folder.is_dir())
}

fn compile(target: &str, flags: &str, output: &Path) -> Result<(), String> {
    let mut command = rustc();
    command
        .args(FLAGS.split_whitespace())
        .args(["--target", target])
        .args(flags.split_whitespace())
        .arg("-o")
        .arg(output);
    if target == variable("TARGET")
        && !flags.contains("-Clinker=")
        && let Ok(linker) = env::var("RUSTC_LINKER")
    {
        command.arg(format!("-Clinker={linker}"));
    }
    let result = command.arg("guest/main.rs").output().map_err(|error| format!("cannot run rustc: {error}"))?;
    if result.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&result.stderr);
    let line = ["cannot find", "unable to find", "error"]
        .iter()
        .find_map(|it| complaint.lines().find(|line| line.contains(it)));
    Err(format!("compiling it for {target} failed: {:.200}", line.unwrap_or("no reason given").trim()))
}

/// Tries musl, static glibc and, for the machine that the library is for, dynamic linking. Returns whether there is
/// a guest at `output`, and why there is no static one.
fn build(architecture: &str, output: &Path) -> (bool, Option<String>) {
    let (musl, gnu) = (format!("{architecture}-unknown-linux-musl"), format!("{architecture}-unknown-linux-gnu"));
    let is_native = variable("CARGO_CFG_TARGET_OS") == "linux" && variable("CARGO_CFG_TARGET_ARCH") == architecture;
    let mut obstacle = format!("the target {musl} was not installed");
    let with_lld = format!("{STATIC} {SELF_CONTAINED}");
    for (target, flags, wanted) in [(&musl, &with_lld[..], true), (&gnu, STATIC, is_native || gnu == variable("HOST"))]
    {
        if wanted && library(target).is_some() {
            match compile(target, flags, output) {
                Ok(()) => return (true, None),
                Err(reason) => obstacle = reason,
            }
        }
    }
    (is_native && compile(&variable("TARGET"), "", output).is_ok(), Some(obstacle))
}

fn main() {
    println!("cargo::rustc-check-cfg=cfg(no_backtraces)");
    println!("cargo::rerun-if-changed=guest");
    println!("cargo::rerun-if-changed=src/wire.rs");
    // `rustup target add` changes this list, and should bring a new guest with it.
    if let Some(host) = library(&variable("HOST"))
        && let Some(components) = host.ancestors().nth(2).map(|rustlib| rustlib.join("components"))
        && components.exists()
    {
        println!("cargo::rerun-if-changed={}", components.display());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let mut list = String::new();
    for architecture in ARCHITECTURES {
        let (exists, obstacle) = build(architecture, &folder.join(architecture));
        let included = format!("Some(include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{architecture}\")))");
        let bytes = if exists { &included } else { "None" };
        let _ = write!(list, "Built {{ architecture: {architecture:?}, bytes: {bytes}, obstacle: {obstacle:?} }},");
    }
    std::fs::write(folder.join("built.rs"), format!("[{list}]")).expect("OUT_DIR is writable");
}
