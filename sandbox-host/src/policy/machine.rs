//! What every policy on this machine starts from: the system, the user's toolchains and the user's secrets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::paths::{Kind, Resolved, resolve};

const LINUX_SYSTEM: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/var/lib/ca-certificates",
    "/nix/store",
    "/gnu/store",
    "/run/current-system/sw",
    "/home/linuxbrew/.linuxbrew",
];

/// Where devices, other users' files and the sockets of services are, in case the caller makes a folder above them readable.
const LINUX_PRIVATE: &[&str] = &["/dev", "/home", "/root", "/run", "/tmp", "/var/tmp", "/mnt/wslg"];

/// macOS does not start programs under a short list of readable folders, so there everything else is readable.
const MACOS_PRIVATE: &[&str] = &[
    "/Users",
    "/Volumes",
    "/Library/Keychains",
    "/System/Volumes/Data",
    "/private/tmp",
    "/private/var/folders",
    "/private/var/root",
    "/private/var/tmp",
    "/dev",
];

/// A toolchain's folder in the home, the variable that finds it when `HOME` is elsewhere, and the part to expose.
const TOOLCHAINS: &[(&str, Option<&str>, &str)] = &[
    (".asdf", Some("ASDF_DATA_DIR"), ""),
    (".bun", None, "bin"),
    (".cargo", Some("CARGO_HOME"), "bin"),
    (".deno", None, "bin"),
    (".dotnet", None, "tools"),
    (".ghcup", None, ""),
    (".local/bin", None, ""),
    (".local/share/fnm", Some("FNM_DIR"), ""),
    (".local/share/mise", Some("MISE_DATA_DIR"), ""),
    (".local/share/pipx/venvs", None, ""),
    (".local/share/uv/python", Some("UV_PYTHON_INSTALL_DIR"), ""),
    (".local/share/uv/tools", None, ""),
    (".nix-profile", None, ""),
    (".nvm", Some("NVM_DIR"), ""),
    (".pyenv", Some("PYENV_ROOT"), ""),
    (".rbenv", Some("RBENV_ROOT"), ""),
    (".rustup", Some("RUSTUP_HOME"), ""),
    (".sdkman/candidates", None, ""),
    (".volta", Some("VOLTA_HOME"), ""),
    ("go/bin", None, ""),
    ("miniconda3", None, ""),
    ("miniforge3", None, ""),
];

const HOME_CREDENTIALS: &[&str] = &[
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".docker",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".local/share/keyrings",
    ".m2/settings.xml",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d",
    ".vault-token",
    "Library/Keychains",
];

/// File modes keep these from other users, but root's commands own them even without capabilities.
const ROOT_CREDENTIALS: &[&str] = &[
    "/etc/NetworkManager/system-connections",
    "/etc/apt/auth.conf",
    "/etc/docker",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/krb5.keytab",
    "/etc/kubernetes",
    "/etc/letsencrypt",
    "/etc/pki/tls/private",
    "/etc/rancher",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/wireguard",
];

/// The facts about a machine and its user that policies are made from. They are gathered once for each backend.
#[derive(Clone, Debug, Default)]
pub(crate) struct Machine {
    /// All are hidden. The first is `~`, and has the toolchains.
    pub(crate) homes: Vec<PathBuf>,
    /// The folders of our state and our settings.
    pub(crate) ours: Vec<PathBuf>,
    pub(crate) readable: Vec<Resolved>,
    /// Hidden unless the caller says otherwise.
    pub(crate) private: Vec<PathBuf>,
    /// Hidden whatever the caller says.
    pub(crate) credentials: Vec<PathBuf>,
    /// The caller's `PATH`, each entry as written and as resolved.
    pub(crate) path: Vec<(String, PathBuf)>,
    pub(crate) variables: BTreeMap<String, String>,
}

impl Machine {
    /// `variable` reads the caller's environment.
    pub(crate) fn survey(homes: &[PathBuf], ours: &[PathBuf], variable: impl Fn(&str) -> Option<String>) -> Self {
        let (system, private) =
            if cfg!(target_os = "macos") { (&["/"][..], MACOS_PRIVATE) } else { (LINUX_SYSTEM, LINUX_PRIVATE) };
        // Containers give users without an account `/` as their home, which is nobody's secret.
        let homes: Vec<_> = homes.iter().filter(|home| home.is_absolute() && home.parent().is_some()).collect();
        let mut machine = Self {
            homes: homes.iter().filter_map(resolved).collect(),
            ours: ours.iter().filter_map(resolved).collect(),
            readable: system.iter().filter_map(existing).collect(),
            private: private.iter().filter_map(resolved).collect(),
            credentials: homes
                .iter()
                .flat_map(|home| HOME_CREDENTIALS.iter().map(|name| home.join(name)))
                .filter_map(resolved)
                .collect(),
            ..Self::default()
        };
        if rustix::process::geteuid().is_root() {
            machine.credentials.extend(ROOT_CREDENTIALS.iter().filter_map(resolved));
        }
        if let Some(cargo) = variable("CARGO_HOME").map(PathBuf::from) {
            machine
                .credentials
                .extend(["credentials", "credentials.toml"].map(|name| cargo.join(name)).iter().filter_map(resolved));
        }

        for (folder, name, part) in TOOLCHAINS {
            let moved = name.and_then(&variable).map(PathBuf::from).filter(|root| root.is_absolute());
            let Some(root) = moved.or_else(|| Some(homes.first()?.join(folder))) else { continue };
            let Some(found) = existing(root.join(part)) else { continue };
            if machine.homes.iter().any(|home| home.starts_with(&found.path)) {
                continue;
            }
            machine.readable.push(found);
            if let (Some(name), Some(root), true) = (name, root.to_str(), part.is_empty()) {
                machine.variables.insert((*name).into(), root.into());
            }
        }
        for name in ["JAVA_HOME", "GOROOT", "DEVELOPER_DIR", "USER", "LOGNAME"] {
            machine.variables.extend(variable(name).map(|value| (name.to_owned(), value)));
        }

        let path = variable("PATH").unwrap_or_default() + ":/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
        for entry in path.split(':').filter(|entry| entry.starts_with('/')) {
            let Some(found) = existing(entry) else { continue };
            if !machine.path.iter().any(|(_, known)| *known == found.path) {
                machine.path.push((entry.to_owned(), found.path));
            }
        }
        machine
    }
}

fn resolved(path: impl AsRef<Path>) -> Option<PathBuf> {
    resolve(path.as_ref()).ok().map(|found| found.path)
}

fn existing(path: impl AsRef<Path>) -> Option<Resolved> {
    resolve(path.as_ref()).ok().filter(|found| found.kind != Kind::Missing)
}
