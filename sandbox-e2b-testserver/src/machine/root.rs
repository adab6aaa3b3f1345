//! A sandbox's file system, and the memory-backed storage that holds what it changes.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::{Plan, check};
use crate::policy::SITES;

/// Only the server's own threads see what is mounted here.
const STORAGE: &str = "/mnt";

const PASSWD: &str = "root:x:0:0:root:/root:/bin/bash\nuser:x:1000:1000::/home/user:/bin/bash\n\
                      nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n";
const GROUP: &str = "root:x:0:\ntty:x:5:\nuser:x:1000:\nnogroup:x:65534:\n";

pub(super) fn folder(name: &str) -> PathBuf {
    Path::new(STORAGE).join(name)
}

/// Gives the calling thread its own mounts, and the namespaces in `more`.
pub(super) fn unshare(more: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor table stays shared, so no descriptor that another thread owns becomes invalid.
    check(unsafe { libc::unshare(libc::CLONE_FS | libc::CLONE_NEWNS | more) })?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // From here on no mount reaches the rest of the machine, while its unmounts still reach us.
    mount("none", "/", "", libc::MS_REC | libc::MS_SLAVE, "")
}

pub(crate) fn mount_storage() -> io::Result<()> {
    unshare(0)?;
    mount("tmpfs", STORAGE, "tmpfs", 0, "mode=755")
}

/// Copies what a sandbox or snapshot has changed.
pub(crate) async fn copy_files(from: &str, to: &str) -> io::Result<()> {
    let mut copy = tokio::process::Command::new("/bin/cp");
    let output = copy.arg("-a").arg(folder(from)).arg(folder(to)).output().await?;
    // A file that a running command removes meanwhile is no failure.
    if folder(to).exists() { Ok(()) } else { Err(io::Error::other(String::from_utf8_lossy(&output.stderr))) }
}

fn mount(source: &str, target: &str, kind: &str, flags: libc::c_ulong, options: &str) -> io::Result<()> {
    let [source, path, kind, options] = [source, target, kind, options].map(|text| CString::new(text).unwrap());
    // SAFETY: all four strings end in NUL and outlive the call.
    check(unsafe { libc::mount(source.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) })
        .map_err(|error| io::Error::new(error.kind(), format!("mounting {target}: {error}")))
}

/// Assembles the root and moves the calling thread into it.
pub(super) fn build(plan: &Plan) -> io::Result<()> {
    let base = format!("{STORAGE}/{}", plan.id);
    let root = format!("{base}/root");
    for name in ["usr", "etc", "proc", "dev", "run", "root", "tmp", "mnt", "home/user", "var/tmp", "var/lib/xkb"] {
        fs::create_dir_all(format!("{root}/{name}"))?;
    }
    mount(&root, &root, "", libc::MS_BIND, "")?;
    for name in ["usr", "etc"] {
        let (upper, work) = (format!("{base}/{name}"), format!("{base}/{name}.{}", plan.id));
        fs::create_dir_all(&upper)?;
        fs::create_dir_all(&work)?;
        let options = format!("lowerdir=/{name},upperdir={upper},workdir={work},index=off");
        mount("overlay", &format!("{root}/{name}"), "overlay", 0, &options)?;
    }
    std::env::set_current_dir(&root)?;
    rustix::process::pivot_root(".", ".")?;
    // SAFETY: the path is a static C string. After the pivot it names the old root, which lies over the new one.
    check(unsafe { libc::umount2(c".".as_ptr(), libc::MNT_DETACH) })?;
    std::env::set_current_dir("/")?;
    make_devices()?;
    if plan.files.is_none() {
        furnish(plan.desktop)?;
    }
    Ok(())
}

/// The machine's own count of out-of-memory kills would mix in those of other tests. Root may write this one.
pub(super) fn replace_vmstat() -> io::Result<()> {
    fs::write("/dev/.vmstat", "oom_kill 0\n")?;
    mount("/dev/.vmstat", "/proc/vmstat", "", libc::MS_BIND, "")
}

fn make_devices() -> io::Result<()> {
    mount("tmpfs", "/dev", "tmpfs", 0, "mode=755")?;
    for (name, major, minor) in
        [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)]
    {
        let path = format!("/dev/{name}");
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        set_mode(&path, 0o666)?;
    }
    fs::create_dir("/dev/pts")?;
    mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666,mode=620,gid=5")?;
    fs::create_dir("/dev/shm")?;
    set_mode("/dev/shm", 0o1777)?;
    symlink("pts/ptmx", "/dev/ptmx")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Makes a fresh root look like a template's.
fn furnish(desktop: bool) -> io::Result<()> {
    for name in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), format!("/{name}"))?;
    }
    set_mode("/tmp", 0o1777)?;
    set_mode("/var/tmp", 0o1777)?;
    set_mode("/root", 0o700)?;
    chown("/home/user", Some(1000), Some(1000))?;
    let sites: String = SITES.iter().map(|(name, address)| format!("{address} {name}\n")).collect();
    let hosts = format!("127.0.0.1 localhost sandbox\n{sites}");
    let lookups = "passwd: files\ngroup: files\nhosts: files\n";
    for (name, text) in [
        ("passwd", PASSWD),
        ("group", GROUP),
        ("hosts", &hosts),
        ("nsswitch.conf", lookups),
        ("shadow", ""),
        ("profile", ""),
    ] {
        let path = Path::new("/etc").join(name);
        let _ = fs::remove_file(&path);
        fs::write(path, text)?;
    }
    if !desktop {
        let _ = fs::remove_file("/usr/bin/Xvfb");
    }
    Ok(())
}

fn set_mode(path: &str, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}
