//! A policy as a Seatbelt profile and the arguments of `sandbox-exec`.
//!
//! Among the rules for one operation the last match decides, so writing every folder before what is in it makes the
//! most specific path win. A rule on a single operation outranks one on its wildcard, so paths are allowed and denied
//! under the same names. No path is ever part of the profile's text: each is a parameter.

#[cfg(test)]
mod evaluate;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::policy::{Access, Kind, Policy, Reach};

pub(crate) const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

/// macOS 11 and 12 match some paths of the data volume without this prefix.
const DATA_VOLUME: &str = "/System/Volumes/Data";

/// Certificate checks in Go programs and in the system's own TLS. `SecurityServer` would open the keychain.
const TRUST: &str = r#"(allow mach-lookup (global-name "com.apple.trustd.agent"))"#;

const OPEN_NETWORK: &str = r#"(allow network-outbound (remote ip "*:*"))
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.networkd")
  (global-name "com.apple.ocspd"))"#;

/// A profile and the paths that its parameters `P0`, `P1`… stand for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile {
    text: String,
    parameters: Vec<PathBuf>,
}

impl Profile {
    /// `proxy` is the loopback port of the allow-list's proxy. `trust` opens the system's certificate service to it.
    pub(crate) fn new(policy: &Policy, proxy: Option<u16>, trust: bool) -> Self {
        let mut profile = Self::default();
        profile.line(include_str!("base.sbpl"));
        profile.paths(policy);
        profile.line(include_str!("devices.sbpl"));
        match (policy.network, proxy) {
            (Reach::Everything, _) => profile.line(&format!("{OPEN_NETWORK}\n{TRUST}")),
            (Reach::Proxy, Some(port)) => {
                profile.line(&format!(r#"(allow network-outbound (remote ip "localhost:{port}"))"#));
                if trust {
                    profile.line(TRUST);
                }
            }
            _ => {}
        }
        profile.pin(policy);
        profile
    }

    /// The arguments of `sandbox-exec`, up to the program's own.
    pub(crate) fn arguments(&self) -> Vec<OsString> {
        let parameters = self.parameters.iter().enumerate().map(|(number, path)| {
            let mut definition = OsString::from(format!("-DP{number}="));
            definition.push(path);
            definition
        });
        [SANDBOX_EXEC, "-p", &self.text]
            .map(OsString::from)
            .into_iter()
            .chain(parameters)
            .chain(["--".into()])
            .collect()
    }

    fn paths(&mut self, policy: &Policy) {
        for (path, rule) in policy.rules() {
            let before = policy.inherited(path);
            for name in self.names(path) {
                // `subpath` alone would let a missing folder be created.
                let filter = format!("(literal {name}) (subpath {name})");
                for (needs, operation) in [(Access::Read, "file-read*"), (Access::Write, "file-write*")] {
                    if (before >= needs) != (rule.access >= needs) {
                        let verdict = if rule.access >= needs { "allow" } else { "deny" };
                        self.line(&format!("({verdict} {operation} {filter})"));
                    }
                }
                // File rules do not cover sockets. Those of workers and test runners live where they can write.
                if before == Access::Write || rule.access == Access::Write {
                    let verdict = if rule.access == Access::Write { "allow" } else { "deny" };
                    self.line(&format!(
                        "({verdict} network-bind network-inbound (local unix-socket (subpath {name})))"
                    ));
                    self.line(&format!("({verdict} network-outbound (remote unix-socket (subpath {name})))"));
                }
            }
        }
        // Resolving a path looks at each folder and link above it, so those show their metadata but no contents.
        let granted = policy.rules().filter(|(_, rule)| rule.access != Access::Hidden).map(|(path, _)| path);
        let ways = granted.chain(policy.hidden_links().map(|link| link.location.as_path())).flat_map(Path::ancestors);
        for path in ways.filter(|path| policy.access(path) == Access::Hidden).collect::<BTreeSet<_>>() {
            for name in self.names(path) {
                self.line(&format!("(allow file-read-metadata (literal {name}))"));
            }
        }
    }

    /// Renaming a folder would move what is in it out from under its rule.
    fn pin(&mut self, policy: &Policy) {
        let writable = policy.rules().filter(|(_, rule)| rule.access == Access::Write && rule.kind == Kind::Folder);
        let between = policy.rules().flat_map(|(path, _)| policy.movable_ancestors(path));
        for path in writable.map(|(path, _)| path).chain(between).collect::<BTreeSet<_>>() {
            for name in self.names(path) {
                self.line(&format!("(deny file-write-unlink (require-all (literal {name}) (vnode-type DIRECTORY)))"));
            }
        }
    }

    /// The parameters for each spelling under which the system may match `path`.
    fn names(&mut self, path: &Path) -> Vec<String> {
        let short = path.strip_prefix(DATA_VOLUME).ok().filter(|rest| !rest.as_os_str().is_empty());
        let spellings = [path.to_owned()].into_iter().chain(short.map(|rest| Path::new("/").join(rest)));
        spellings
            .map(|spelling| {
                let number = self.parameters.iter().position(|known| *known == spelling).unwrap_or_else(|| {
                    self.parameters.push(spelling);
                    self.parameters.len() - 1
                });
                format!(r#"(param "P{number}")"#)
            })
            .collect()
    }

    fn line(&mut self, text: &str) {
        self.text.push_str(text);
        self.text.push('\n');
    }
}
