//! Why bubblewrap could not set a sandbox up, and what mends it.

use sandbox_core::util::excerpt;
use sandbox_core::{Error, ErrorKind};

const APPARMOR: &str = "AppArmor restricts user namespaces, as on Ubuntu 24.04; install `apparmor-profiles`, copy \
    /usr/share/apparmor/extra-profiles/bwrap-userns-restrict to /etc/apparmor.d/ and load it with `apparmor_parser -r`";
const NO_NAMESPACES: &str = "user namespaces are forbidden; set the sysctl `kernel.unprivileged_userns_clone=1`, or \
    start the container with `--security-opt seccomp=unconfined`";
const USED_UP: &str = "namespaces are used up or switched off; raise the sysctl `user.max_user_namespaces`";
const NO_MOUNTS: &str = "AppArmor or SELinux forbids mounts; start the container with `--security-opt \
    apparmor=unconfined` or `--security-opt label=disable`";
const MASKED_PROC: &str = "the container masks parts of /proc; start it with `--security-opt systempaths=unconfined` \
    (Docker) or `--security-opt unmask=ALL` (Podman)";
const NO_EXECUTION: &str = "the guest cannot be executed; set the sysctl `vm.memfd_noexec=0`, and check that a guest \
    named in the settings is for this machine";

const REMEDIES: &[(&str, &str)] = &[
    ("loopback: Failed RTM_NEW", APPARMOR),
    ("setting up uid map", APPARMOR),
    ("No permissions to create", NO_NAMESPACES),
    ("No permissions to creating", NO_NAMESPACES),
    ("ENOSPC", USED_UP),
    ("Creating new namespace failed", NO_NAMESPACES),
    ("Failed to make / slave", NO_MOUNTS),
    ("Failed to mount tmpfs", NO_MOUNTS),
    ("Can't mount proc on", MASKED_PROC),
    ("execvp", NO_EXECUTION),
    ("Unknown option", "this bubblewrap is too old; install 0.4 or later"),
    ("source path", "a path of the policy went away or cannot be entered; check it and try again"),
];

/// What bubblewrap printed, with the remedy where its cause is known.
pub(super) fn explain(printed: &str) -> Error {
    let is_full = ["Resource temporarily unavailable", "Cannot allocate memory", "Too many open files"];
    let (kind, remedy) = if is_full.iter().any(|sign| printed.contains(sign)) {
        (ErrorKind::Busy, "the machine has no room for it now; try again later")
    } else {
        let known = REMEDIES.iter().find(|(sign, _)| printed.contains(sign));
        (ErrorKind::Unavailable, known.map_or("run `sandbox doctor`", |(_, remedy)| remedy))
    };
    Error::new(kind, format!("bubblewrap could not set the sandbox up ({}): {remedy}", excerpt(printed.trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_failures_get_their_remedies() {
        for (printed, remedy) in [
            ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", APPARMOR),
            ("bwrap: setting up uid map: Permission denied", APPARMOR),
            ("bwrap: No permissions to create new namespace, likely because the kernel does not allow", NO_NAMESPACES),
            (
                "bwrap: Creating new namespace failed: nesting depth or /proc/sys/user/max_*_namespaces exceeded (ENOSPC)",
                USED_UP,
            ),
            ("bwrap: Failed to make / slave: Permission denied", NO_MOUNTS),
            ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", MASKED_PROC),
            ("something new", "run `sandbox doctor`"),
        ] {
            assert!(explain(printed).to_string().ends_with(remedy), "{printed}");
        }
    }
}
