//! Making a policy from the machine's defaults, the installation's settings and one sandbox's folders.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::{Error, ErrorKind, Result};

use super::{Access, Kind, Link, Machine, Policy, Reach, Resolved, Rule, environment, expand_home, git, resolve};
use crate::HostConfig;

/// One sandbox's part of a policy. The folders of our own are resolved, and need not exist yet.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) workspace: PathBuf,
    /// Whether the workspace is a user's own folder.
    pub(crate) host_folder: bool,
    pub(crate) read_only: bool,
    pub(crate) allow_commits: bool,
    /// The folder that holds `home` and `tmp`.
    pub(crate) private: PathBuf,
    pub(crate) cache: PathBuf,
    pub(crate) network: Reach,
}

impl Policy {
    pub(crate) fn new(machine: &Machine, config: &HostConfig, request: &Request) -> Result<Self> {
        let mut draft = Draft { machine, rules: BTreeMap::new(), links: BTreeSet::new() };
        draft.defaults(request.network);
        let workspace = draft.own_folders(config, request)?;
        let given = draft.settings(config, &workspace)?;
        if request.host_folder {
            draft.git(&workspace, request)?;
        }
        for path in machine.ours.iter().chain(&machine.credentials) {
            draft.hide(path);
        }
        let mut policy = draft.finish(workspace, request.network);
        if policy.access(&policy.workspace) == Access::Hidden {
            let shown = policy.workspace.display();
            return Err(Error::invalid(format!("the workspace {shown} is listed as hidden; take it off that list")));
        }
        // A command could have made such a link, to point the next sandbox's grant anywhere.
        let planted = |link: &&Link| {
            link.location.starts_with(&policy.workspace) || policy.access(&link.location) == Access::Write
        };
        if let Some(link) = given.iter().find(planted) {
            return Err(forbidden(&link.location, "is a link that commands could have made; name its target instead"));
        }
        policy.environment = environment::variables(machine, &policy, &request.private, &request.cache);
        Ok(policy)
    }
}

struct Draft<'a> {
    machine: &'a Machine,
    /// A hidden path's kind is looked up only if the rule turns out to matter.
    rules: BTreeMap<PathBuf, (Access, Option<Kind>)>,
    links: BTreeSet<Link>,
}

impl Draft<'_> {
    fn defaults(&mut self, network: Reach) {
        let machine = self.machine;
        for path in machine.private.iter().chain(&machine.homes) {
            self.hide(path);
        }
        for found in &machine.readable {
            self.grant(found, Access::Read);
        }
        if network == Reach::Everything {
            // This is often a link into `/run`.
            let resolver = resolve(Path::new("/etc/resolv.conf")).ok().filter(|found| found.kind == Kind::File);
            resolver.inspect(|found| self.grant(found, Access::Read));
        }
    }

    /// Grants the workspace, the private folder and the cache, and returns the workspace's resolved path.
    fn own_folders(&mut self, config: &HostConfig, request: &Request) -> Result<PathBuf> {
        let workspace = if request.host_folder {
            self.users_folder(config, request)?
        } else {
            Resolved::folder(&request.workspace)
        };
        self.grant(&workspace, if request.read_only { Access::Read } else { Access::Write });
        // One rule covers everything private, unless a read-only workspace is in there too.
        if request.read_only && workspace.path.starts_with(&request.private) {
            for name in ["home", "tmp"] {
                self.grant(&Resolved::folder(request.private.join(name)), Access::Write);
            }
        } else {
            self.grant(&Resolved::folder(&request.private), Access::Write);
        }
        self.grant(&Resolved::folder(&request.cache), Access::Write);
        Ok(workspace.path)
    }

    fn users_folder(&self, config: &HostConfig, request: &Request) -> Result<Resolved> {
        let given = &request.workspace;
        let folder = resolve_given(given)?;
        if folder.kind != Kind::Folder {
            return Err(Error::invalid(format!("the workspace {} is not a folder; make it first", given.display())));
        }
        let is_this = |approved: &PathBuf| {
            self.expand(approved).and_then(|path| resolve_given(&path)).is_ok_and(|found| found.path == folder.path)
        };
        if config.approved_folders.as_ref().is_some_and(|approved| !approved.iter().any(is_this)) {
            return Err(forbidden(&folder.path, "is not an approved project folder; add it to `approved_folders`"));
        }
        self.check_grant(&folder.path, Access::Write)?;
        if !is_usable(&folder.path, !request.read_only) {
            let message = format!(
                "commands run as this user without privileges, and could not use {}; run as its owner, or change its mode",
                folder.path.display()
            );
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(folder)
    }

    /// Applies the installation's lists, the strictest last, and returns the links that its grants go through.
    fn settings(&mut self, config: &HostConfig, workspace: &Path) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for (paths, access) in
            [(&config.writable, Access::Write), (&config.readable, Access::Read), (&config.hidden, Access::Hidden)]
        {
            for given in paths {
                let path = self.expand(given)?;
                let found = resolve_given(&workspace.join(&path))?;
                if found.kind == Kind::Missing && is_for_a_shell(given) {
                    // It would otherwise be taken for a file that is absent, and hide nothing.
                    return Err(Error::invalid(format!(
                        "{} in the host settings names no file: patterns and variables are not expanded; list each path",
                        given.display()
                    )));
                } else if access == Access::Hidden
                    && ["/dev", "/proc", "/sys"].iter().any(|folder| found.path.starts_with(folder))
                {
                    let message =
                        format!("{} is the kernel's, and cannot be hidden; take it off the list", path.display());
                    return Err(Error::new(ErrorKind::Unsupported, message));
                } else if access == Access::Hidden {
                    self.hide(&found.path);
                } else if found.kind == Kind::Missing && path.is_absolute() {
                    let message =
                        format!("{} does not exist; make it, or take it out of the host settings", path.display());
                    return Err(Error::new(ErrorKind::NotFound, message));
                } else if found.kind != Kind::Missing && found.path != workspace {
                    // The spec alone says whether the workspace itself is writable.
                    self.check_grant(&found.path, access)?;
                    self.grant(&found, access);
                    links.extend(found.links);
                }
            }
        }
        Ok(links)
    }

    /// Hooks and configuration in a git folder later run outside the sandbox, so all of it is protected.
    fn git(&mut self, workspace: &Path, request: &Request) -> Result<()> {
        let commits = request.allow_commits && !request.read_only;
        let dot_git = workspace.join(".git");
        let found = resolve_given(&dot_git)?;
        if !found.links.is_empty() {
            return if request.allow_commits || request.read_only {
                Ok(())
            } else {
                let message = format!("{} is a link, which cannot be made read-only; allow commits", dot_git.display());
                Err(Error::new(ErrorKind::Unsupported, message))
            };
        }
        let external = (found.kind == Kind::File).then(|| git::external_folder(workspace)).flatten();
        let external = external.filter(|folder| self.check_grant(folder, Access::Write).is_ok()).map(Resolved::folder);
        for found in external.iter().chain((!commits && found.kind != Kind::Missing).then_some(&found)) {
            // The installation may have been stricter.
            let listed = self.rules.get(&found.path).map_or(Access::Write, |(access, _)| *access);
            self.grant(found, listed.min(if commits { Access::Write } else { Access::Read }));
        }
        Ok(())
    }

    fn check_grant(&self, path: &Path, access: Access) -> Result<()> {
        let machine = self.machine;
        if machine.credentials.iter().any(|secret| is_within(path, secret)) {
            return Err(forbidden(path, "holds credentials, which are always hidden; copy what is needed elsewhere"));
        }
        if machine.ours.iter().any(|ours| is_within(path, ours)) || path.starts_with("/proc") {
            return Err(forbidden(path, "belongs to the sandbox runner or the kernel; choose another folder"));
        }
        let precious = machine.homes.iter().chain(&machine.ours).find(|precious| is_within(precious, path));
        match precious.filter(|_| access == Access::Write) {
            Some(inner) => Err(forbidden(path, &format!("contains {}; choose a folder further down", inner.display()))),
            None => Ok(()),
        }
    }

    fn expand(&self, path: &Path) -> Result<PathBuf> {
        expand_home(path, self.machine.homes.first().map(PathBuf::as_path))
    }

    fn grant(&mut self, found: &Resolved, access: Access) {
        self.rules.insert(found.path.clone(), (access, Some(found.kind)));
        self.links.extend(found.links.iter().cloned());
    }

    fn hide(&mut self, path: &Path) {
        self.rules.insert(path.to_owned(), (Access::Hidden, None));
    }

    fn finish(self, workspace: PathBuf, network: Reach) -> Policy {
        let mut policy =
            Policy { rules: BTreeMap::new(), links: self.links, workspace, network, environment: BTreeMap::new() };
        for (path, (access, kind)) in self.rules {
            if access != policy.inherited(&path) {
                let kind = kind.unwrap_or_else(|| match path.symlink_metadata() {
                    Ok(metadata) if metadata.is_dir() => Kind::Folder,
                    Ok(_) => Kind::File,
                    Err(_) => Kind::Missing,
                });
                policy.rules.insert(path, Rule { access, kind });
            }
        }
        policy
    }
}

/// Whether a path looks like a pattern, a variable or another user's home.
fn is_for_a_shell(path: &Path) -> bool {
    let text = path.to_string_lossy();
    text.contains(['*', '?', '$']) || (text.starts_with('~') && !path.starts_with("~"))
}

/// Whether commands could list a folder and, if asked, change it. Root's have only the rights that the mode gives.
fn is_usable(folder: &Path, write: bool) -> bool {
    let needed: u8 = if write { 0o7 } else { 0o5 };
    if cfg!(target_os = "macos") || !rustix::process::geteuid().is_root() {
        return rustix::fs::access(folder, rustix::fs::Access::from_bits_retain(needed.into())).is_ok();
    }
    folder.metadata().is_ok_and(|metadata| {
        let class = [metadata.uid(), metadata.gid()].iter().position(|id| *id == 0).unwrap_or(2);
        (metadata.mode() >> (6 - 3 * class)) as u8 & needed == needed
    })
}

/// Whether `path` is `folder` or in it. The file system of a Mac ignores case.
fn is_within(path: &Path, folder: &Path) -> bool {
    let folded = |path: &Path| PathBuf::from(path.to_string_lossy().to_lowercase());
    if cfg!(target_os = "macos") { folded(path).starts_with(folded(folder)) } else { path.starts_with(folder) }
}

fn resolve_given(path: &Path) -> Result<Resolved> {
    let found = resolve(path).map_err(|error| Error::io(format_args!("cannot resolve {}", path.display()), error))?;
    match found.path.to_str() {
        Some(_) => Ok(found),
        None => Err(Error::invalid(format!("the path {} is not UTF-8; rename it", found.path.display()))),
    }
}

fn forbidden(path: &Path, why: &str) -> Error {
    Error::new(ErrorKind::Forbidden, format!("{} {why}", path.display()))
}
