//! The variables that every command starts from. Nothing else of the caller's environment gets in.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Access, Machine, Policy, resolve};

/// Where each tool keeps downloads, below the sandbox's cache. The user's real caches are never writable, because a
/// command could then poison a later build outside the sandbox.
const CACHES: &[(&str, &str)] = &[
    ("CARGO_HOME", "cargo"),
    ("GOCACHE", "go-build"),
    ("GOMODCACHE", "go-mod"),
    ("GRADLE_USER_HOME", "gradle"),
    ("PIP_CACHE_DIR", "pip"),
    ("UV_CACHE_DIR", "uv"),
    ("npm_config_cache", "npm"),
];

pub(super) fn variables(machine: &Machine, policy: &Policy, private: &Path, cache: &Path) -> BTreeMap<String, String> {
    let mut variables = machine.variables.clone();
    let mut set = |name: &str, value: &Path| variables.insert(name.to_owned(), value.to_string_lossy().into_owned());
    set("HOME", &private.join("home"));
    set("TMPDIR", &private.join("tmp"));
    set("XDG_CACHE_HOME", cache);
    for (name, folder) in CACHES {
        set(name, &cache.join(folder));
    }
    if cfg!(target_os = "macos") {
        // zsh ignores `TMPDIR`, and xcrun would keep its cache in the user's own temporary folder.
        set("TMPPREFIX", &private.join("tmp/zsh"));
        set("xcrun_db", &private.join("tmp/xcrun_db"));
    }
    variables.insert("LANG".into(), if cfg!(target_os = "macos") { "en_US.UTF-8" } else { "C.UTF-8" }.into());
    variables.insert("PATH".into(), search_path(machine, policy));
    variables
}

/// The caller's `PATH` without the folders that are hidden.
fn search_path(machine: &Machine, policy: &Policy) -> String {
    let visible = machine.path.iter().filter(|(_, resolved)| policy.access(resolved) != Access::Hidden);
    let entries: Vec<_> = visible
        .map(|(written, resolved)| {
            // The written form is kept where it works, since some tools find their own files through it.
            let works = Path::new(written) == resolved
                || resolve(written.as_ref()).is_ok_and(|found| {
                    found
                        .links
                        .iter()
                        .all(|link| policy.links.contains(link) || policy.access(&link.location) != Access::Hidden)
                });
            if works { written.into() } else { resolved.to_string_lossy() }
        })
        .collect();
    entries.join(":")
}
