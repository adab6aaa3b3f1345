//! Operating-system packages: their names, the layer that installs them, and why it failed.

use serde::{Deserialize, Serialize};

/// The tool that installs packages in a base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PackageManager {
    /// Alpine's.
    Apk,
    /// Debian's and Ubuntu's.
    Apt,
}

/// Packages that go by different names, as apt's and apk's.
const TWINS: &[(&str, &str)] = &[
    ("build-essential", "build-base"),
    ("cron", "cronie"),
    ("default-jdk", "openjdk21"),
    ("default-mysql-client", "mariadb-client"),
    ("dnsutils", "bind-tools"),
    ("docker.io", "docker-cli"),
    ("fd-find", "fd"),
    ("fonts-liberation", "font-liberation"),
    ("fonts-noto", "font-noto"),
    ("gh", "github-cli"),
    ("golang", "go"),
    ("libbz2-dev", "bzip2-dev"),
    ("libc6-dev", "musl-dev"),
    ("libcurl4-openssl-dev", "curl-dev"),
    ("libjpeg-dev", "jpeg-dev"),
    ("liblzma-dev", "xz-dev"),
    ("libncurses-dev", "ncurses-dev"),
    ("libreadline-dev", "readline-dev"),
    ("libsqlite3-dev", "sqlite-dev"),
    ("libssl-dev", "openssl-dev"),
    ("libxslt1-dev", "libxslt-dev"),
    ("libyaml-dev", "yaml-dev"),
    ("linux-libc-dev", "linux-headers"),
    ("ninja-build", "ninja"),
    ("openjdk-17-jdk", "openjdk17"),
    ("pkg-config", "pkgconf"),
    ("protobuf-compiler", "protobuf"),
    ("redis-tools", "redis"),
    ("rustc", "rust"),
    ("sqlite3", "sqlite"),
    ("xz-utils", "xz"),
    ("zlib1g-dev", "zlib-dev"),
];

/// Whether all of `name` matches `[a-z0-9][a-z0-9.+_-]*`, which makes it safe in a `RUN` line.
pub(super) fn is_package_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 128 && name.starts_with(is_plain) && name.chars().all(|c| is_plain(c) || ".+_-".contains(c))
}

impl PackageManager {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Apk => "apk",
            Self::Apt => "apt",
        }
    }

    /// One `RUN` instruction, or nothing for no packages.
    pub(super) fn layer(self, packages: &[impl AsRef<str>]) -> String {
        // To apt, `git-` means "remove git". A plus after it means "install", and leaves the hyphen in the name.
        let mark = |name: &str| if self == Self::Apt && name.ends_with('-') { "+" } else { "" };
        let names = packages.iter().map(AsRef::as_ref).map(|name| format!("{name}{}", mark(name)));
        let names = names.collect::<Vec<_>>().join(" ");
        match self {
            _ if packages.is_empty() => String::new(),
            Self::Apk => format!("RUN apk add --no-cache {names}\n"),
            // Without Pattern-Only, apt takes an unknown name with a dot or a plus for a regular expression.
            Self::Apt => format!(
                "RUN apt-get update \\\n && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
                 -o APT::Cmd::Pattern-Only=true \\\n    {names} \\\n && rm -rf /var/lib/apt/lists/*\n"
            ),
        }
    }

    /// This manager's name for what the other one calls `package`.
    fn twin(self, package: &str) -> Option<String> {
        let (foreign_prefix, own_prefix, listed) = match self {
            Self::Apk => ("python3-", "py3-", TWINS.iter().find(|twin| twin.0 == package).map(|twin| twin.1)),
            Self::Apt => ("py3-", "python3-", TWINS.iter().find(|twin| twin.1 == package).map(|twin| twin.0)),
        };
        listed.map(str::to_owned).or_else(|| Some(format!("{own_prefix}{}", package.strip_prefix(foreign_prefix)?)))
    }
}

/// Reads a build's log, line by line, for the reason why an installation failed.
#[derive(Debug, Default)]
pub(super) struct Diagnosis {
    missing: Vec<(PackageManager, String)>,
    absent_tool: Option<PackageManager>,
    no_index: bool,
}

impl Diagnosis {
    const MAX_MISSING: usize = 20;

    pub(super) fn read(&mut self, line: &str) {
        let line = line.trim_end();
        let after = |mark: &str| line.split_once(mark).map(|(_, rest)| rest);
        let before = |mark: &str| line.split_once(mark).and_then(|(start, _)| start.rsplit(' ').next());
        let apt = after("E: Unable to locate package ")
            .or_else(|| before("' has no installation candidate")?.strip_prefix('\''))
            .map(|name| (PackageManager::Apt, name));
        let apk =
            before(" (no such package)").or_else(|| before(" (missing):")).map(|name| (PackageManager::Apk, name));
        if let Some((manager, name)) = apt.or(apk)
            && is_package_name(name)
            && self.missing.len() < Self::MAX_MISSING
            && !self.missing.iter().any(|(_, known)| known == name)
        {
            self.missing.push((manager, name.to_owned()));
        }
        match before(": not found").or_else(|| before(": command not found")) {
            Some("apk") => self.absent_tool = Some(PackageManager::Apk),
            Some("apt-get") => self.absent_tool = Some(PackageManager::Apt),
            _ => {}
        }
        self.no_index |= line.contains("W: Failed to fetch ") || line.contains("WARNING: fetching ");
    }

    /// A sentence for the administrator, if the log showed a known cause.
    pub(super) fn hint(&self) -> Option<String> {
        if self.no_index && !self.missing.is_empty() {
            return Some("the package index could not be fetched; check the build's network and proxy".into());
        }
        let missing = self.missing.iter().map(|(manager, name)| {
            let tool = manager.name();
            match manager.twin(name) {
                Some(twin) => format!("{tool} has no package `{name}`; its name there is `{twin}`"),
                None => {
                    format!("{tool} has no package `{name}`; check the spelling, as apt and apk name some differently")
                }
            }
        });
        let absent = self.absent_tool.map(|manager| {
            format!(
                "the image has no {}; if it is a base's mirror, set that mirror's `package_manager`",
                manager.name()
            )
        });
        missing.reduce(|all, next| format!("{all}. {next}")).or(absent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hint(log: &str) -> String {
        let mut diagnosis = Diagnosis::default();
        log.lines().for_each(|line| diagnosis.read(line));
        diagnosis.hint().unwrap_or_default()
    }

    #[test]
    fn a_name_must_match_in_full() {
        for name in ["g++", "7zip", "python3.11-venv", "a_b"] {
            assert!(is_package_name(name), "{name}");
        }
        for name in ["", "-y", "jq\n", "jq;id", "jq curl", "Jq", "$(id)", "jq=1", "./a.deb", "é"] {
            assert!(!is_package_name(name), "{name}");
        }
    }

    #[test]
    fn a_missing_package_is_named_with_its_twin() {
        let apk = hint(
            "ERROR: unable to select packages:\n  libssl-dev (no such package):\n  python3-lxml (no such package):",
        );
        assert!(apk.contains("`libssl-dev`; its name there is `openssl-dev`") && apk.contains("`py3-lxml`"), "{apk}");
        assert!(hint("E: Unable to locate package build-base").contains("`build-essential`"));
        assert!(hint("E: Package 'nosuch' has no installation candidate").contains("apt has no package `nosuch`"));
    }

    #[test]
    fn other_causes_are_not_blamed_on_a_package() {
        assert!(hint("W: Failed to fetch http://mirror.example/x\nE: Unable to locate package jq").contains("network"));
        assert!(hint("/bin/sh: 1: apk: not found").contains("package_manager"));
        assert_eq!(hint("make: *** [all] Error 2"), "");
    }
}
