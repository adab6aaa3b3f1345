//! A policy as bubblewrap's options.
//!
//! The root is an empty file system, so whatever is not mounted does not exist. Each bind mount costs bubblewrap a
//! reading of the mount table, which is why the policy holds only the rules that change something.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::policy::{Access, Kind, Policy, Reach};

/// The options that confine a process to `policy`. All exist in bubblewrap 0.4, but a `tmpfs_size` needs 0.7.
pub(crate) fn arguments(policy: &Policy, tmpfs_size: Option<u64>) -> Vec<OsString> {
    let mut list = Arguments::default();
    list.words("--unshare-user --unshare-pid --unshare-ipc --unshare-cgroup-try --cap-drop ALL --as-pid-1");
    if policy.network != Reach::Everything {
        list.words("--unshare-net");
    }
    let root = Path::new("/");
    let root_is_visible = policy.access(root) != Access::Hidden;
    if root_is_visible {
        list.bind("--ro-bind", root);
    }
    list.words("--dev /dev --proc /proc");
    let mut masks = Vec::new();
    match tmpfs_size {
        Some(size) => {
            list.words(&format!("--size {size} --tmpfs /tmp --size {size} --tmpfs /dev/shm"));
            masks.push(Path::new("/dev"));
        }
        None => list.words("--tmpfs /tmp"),
    }

    // A later mount covers an earlier one, and the rules come with every folder before what is in it.
    let mut pinned = BTreeSet::new();
    for (path, rule) in policy.rules().filter(|(_, rule)| rule.kind != Kind::Missing) {
        let is_replaced = rule.access == Access::Hidden && ["/dev", "/tmp"].map(Path::new).contains(&path);
        if path == root || is_replaced {
            continue;
        }
        // A mount point cannot be renamed, but a folder above it can, which would carry the protected path away.
        for folder in policy.movable_ancestors(path) {
            if pinned.insert(folder) {
                list.bind("--bind", folder);
            }
        }
        match (rule.access, rule.kind) {
            (Access::Write, _) => list.bind("--bind", path),
            (Access::Read, _) => list.bind("--ro-bind", path),
            (Access::Hidden, Kind::Folder) => {
                list.option("--tmpfs", &[path]);
                masks.push(path);
            }
            // Devices do not work on a bind mount, so opening this fails.
            (Access::Hidden, _) => list.option("--ro-bind", &[Path::new("/dev/null"), path]),
        }
    }
    for link in policy.hidden_links() {
        list.option("--symlink", &[&link.target, &link.location]);
    }
    // These stay writable until here, because mount points and links are made in them.
    for path in masks.into_iter().chain((!root_is_visible).then_some(root)) {
        list.option("--remount-ro", &[path]);
    }
    list.0
}

#[derive(Default)]
struct Arguments(Vec<OsString>);

impl Arguments {
    fn words(&mut self, words: &str) {
        self.0.extend(words.split(' ').map(OsString::from));
    }

    fn option(&mut self, name: &str, paths: &[&Path]) {
        self.0.push(name.into());
        self.0.extend(paths.iter().map(|path| OsStr::new(path).to_owned()));
    }

    fn bind(&mut self, name: &str, path: &Path) {
        self.option(name, &[path, path]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::tests::sample;

    #[test]
    fn mounts_go_from_the_outside_in() {
        let rules = [
            ("/usr", Access::Read, Kind::Folder),
            ("/w", Access::Write, Kind::Folder),
            ("/w/.env", Access::Hidden, Kind::File),
            ("/w/.git", Access::Read, Kind::Folder),
            ("/w/a/b/keys", Access::Hidden, Kind::Folder),
            ("/w/a/b/keys/public", Access::Read, Kind::File),
            ("/w/absent", Access::Hidden, Kind::Missing),
        ];
        let policy = sample(&rules, &[("/bin", "usr/bin"), ("/usr/lib64", "lib")], Reach::Proxy);
        let expected = "--unshare-user --unshare-pid --unshare-ipc --unshare-cgroup-try --cap-drop ALL --as-pid-1 \
            --unshare-net --dev /dev --proc /proc --tmpfs /tmp --ro-bind /usr /usr --bind /w /w \
            --ro-bind /dev/null /w/.env --ro-bind /w/.git /w/.git --bind /w/a /w/a --bind /w/a/b /w/a/b \
            --tmpfs /w/a/b/keys --ro-bind /w/a/b/keys/public /w/a/b/keys/public --symlink usr/bin /bin \
            --remount-ro /w/a/b/keys --remount-ro /";
        assert_eq!(arguments(&policy, None).join(" ".as_ref()), expected);
    }
}
