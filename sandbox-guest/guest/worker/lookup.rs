//! What every command starts from, and the search along `PATH`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::tar::path;
use crate::sys;

const DEFAULT_PATH: &[u8] = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const REMEMBERED: usize = 256;

/// What the guest was started with.
pub(crate) struct Base {
    /// `NAME=value` entries.
    pub(super) env: Vec<Vec<u8>>,
    pub(crate) shell: Option<Vec<u8>>,
    /// The limit from before the guest raised its own.
    pub(crate) descriptor_limit: [u64; 2],
}

impl Base {
    pub(crate) fn capture(hidden: &[String]) -> Self {
        let entry = |name: &[u8], value: &[u8]| [name, b"=", value].concat();
        let shown = std::env::vars_os().filter(|(name, _)| !hidden.iter().any(|hidden| *name == **hidden));
        let mut env: Vec<_> = shown.map(|(name, value)| entry(name.as_bytes(), value.as_bytes())).collect();
        if value_of(env.iter().map(Vec::as_slice), b"PATH=").is_none() {
            env.push(entry(b"PATH", DEFAULT_PATH));
        }
        let shell = find_shell(value_of(env.iter().map(Vec::as_slice), b"PATH="));
        let mut descriptor_limit = [0; 2];
        sys::getrlimit(sys::RLIMIT_NOFILE, &mut descriptor_limit);
        Self { env, shell, descriptor_limit }
    }
}

pub(super) fn value_of<'a>(mut env: impl Iterator<Item = &'a [u8]>, prefix: &[u8]) -> Option<&'a [u8]> {
    env.find_map(|entry| entry.strip_prefix(prefix))
}

/// The system's own folders come first: they cost the fewest lookups, and no command can put a shell there.
fn find_shell(search: Option<&[u8]>) -> Option<Vec<u8>> {
    let executable = |file: &Vec<u8>| fs::metadata(path(file)).is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    [&b"bash"[..], b"sh"].into_iter().find_map(|name| {
        let places = candidates(name, Some(b"/bin")).chain(candidates(name, search));
        places.filter(|file| file.starts_with(b"/")).find(executable)
    })
}

fn candidates<'a>(name: &'a [u8], search: Option<&'a [u8]>) -> impl Iterator<Item = Vec<u8>> + 'a {
    let folders = search.unwrap_or(DEFAULT_PATH).split(|byte| *byte == b':');
    folders.map(move |folder| [if folder.is_empty() { b"." } else { folder }, b"/", name].concat())
}

/// Remembers where programs are not. On a FUSE root each such miss is a round trip to a daemon.
///
/// Only misses within a read-only image are kept, so a program that is installed earlier on `PATH` is always found.
pub(super) struct Lookup {
    /// The root's device, if it cannot change.
    frozen: Option<u64>,
    /// Misses that were examined, and whether each is permanent.
    misses: Vec<(Vec<u8>, bool)>,
}

impl Lookup {
    pub(super) fn new() -> Self {
        let frozen = if sys::root_is_frozen() { fs::metadata("/").ok().map(|root| root.dev()) } else { None };
        Self { frozen, misses: Vec::new() }
    }

    /// The files to try, in order.
    pub(super) fn files(&self, program: &[u8], search: Option<&[u8]>) -> Vec<Vec<u8>> {
        if program.is_empty() || program.contains(&b'/') {
            return vec![program.to_vec()];
        }
        let absent = |file: &Vec<u8>| self.misses.iter().any(|(miss, permanent)| *permanent && miss == file);
        candidates(program, search).filter(|file| !absent(file)).collect()
    }

    pub(super) fn note_miss(&mut self, file: Vec<u8>) {
        let Some(device) = self.frozen else { return };
        if self.misses.len() < REMEMBERED && !self.misses.iter().any(|(miss, _)| *miss == file) {
            let permanent = file.starts_with(b"/") && never_exists(path(&file), device, 8);
            self.misses.push((file, permanent));
        }
    }
}

/// Whether the way to `file` breaks off without ever leaving the frozen device, also through links.
fn never_exists(file: &Path, device: u64, links_left: u8) -> bool {
    let mut reached = std::path::PathBuf::new();
    let mut components = file.components();
    while let Some(component) = components.next() {
        let next = reached.join(component);
        match fs::symlink_metadata(&next) {
            Err(error) => return sys::code(&error) == sys::ENOENT,
            Ok(found) if found.is_symlink() => {
                let onward =
                    |target| never_exists(&reached.join(target).join(components.as_path()), device, links_left - 1);
                return links_left > 0 && fs::read_link(&next).is_ok_and(onward);
            }
            Ok(found) if found.dev() != device => return false,
            Ok(_) => reached = next,
        }
    }
    false
}
