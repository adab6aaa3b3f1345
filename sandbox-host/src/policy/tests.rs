//! Policies made for a pretend home in a temporary folder.

use std::os::unix::fs::symlink;
use std::process::Command;

use sandbox_core::{ErrorKind, Result};

use super::*;
use crate::HostConfig;

/// A home with a toolchain, a key, our state and a project that is a repository.
pub(crate) struct Fixture {
    _folder: tempfile::TempDir,
    root: PathBuf,
    pub(crate) request: Request,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for path in
            ["home/.cargo/bin", "home/.ssh", "home/project/.git/hooks", "home/project/a/b", "home/data/private/public"]
        {
            std::fs::create_dir_all(root.join(path)).unwrap();
        }
        std::fs::write(root.join("home/project/.env"), "").unwrap();
        let request = Request {
            workspace: root.join("home/project"),
            host_folder: true,
            read_only: false,
            allow_commits: false,
            private: root.join("home/state/run/1"),
            cache: root.join("home/state/run/1/cache"),
            network: Reach::Nothing,
        };
        Self { _folder: folder, root, request }
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub(crate) fn policy(&self, config: HostConfig) -> Result<Policy> {
        let variable = |name: &str| match name {
            "PATH" => Some(format!("{0}/home/.cargo/bin:.:{0}/home/data:/usr/bin", self.root.display())),
            "API_TOKEN" => Some("secret".to_owned()),
            _ => None,
        };
        let homes = ["home", "own-home"].map(|home| self.path(home));
        let machine = Machine::survey(&homes, &[self.path("home/state")], variable);
        Policy::new(&machine, &config, &self.request)
    }

    #[track_caller]
    fn expect(&self, config: HostConfig, expected: &[(&str, Access)]) {
        let policy = self.policy(config).unwrap();
        let found: Vec<_> = expected.iter().map(|(path, _)| (*path, policy.access(&self.path(path)))).collect();
        assert_eq!(found, expected);
    }

    fn refusal(&self, config: HostConfig) -> ErrorKind {
        self.policy(config).unwrap_err().kind()
    }
}

/// A policy with fixed paths, as a desktop has.
pub(crate) fn sample(rules: &[(&str, Access, Kind)], links: &[(&str, &str)], network: Reach) -> Policy {
    Policy {
        rules: rules.iter().map(|&(path, access, kind)| (path.into(), Rule { access, kind })).collect(),
        links: links
            .iter()
            .map(|(location, target)| Link { location: location.into(), target: target.into() })
            .collect(),
        workspace: rules.iter().find(|(_, access, _)| *access == Access::Write).unwrap().0.into(),
        network,
        environment: BTreeMap::new(),
    }
}

#[test]
fn the_home_is_hidden_apart_from_toolchains_and_the_workspace() {
    Fixture::new().expect(
        HostConfig::new(),
        &[
            ("/usr/bin/env", Access::Read),
            ("home/data", Access::Hidden),
            ("home/.cargo/bin/cargo", Access::Read),
            ("home/.cargo/config.toml", Access::Hidden),
            ("home/project/a", Access::Write),
            ("home/project/.git/hooks/pre-commit", Access::Read),
            ("home/state/run/1/tmp", Access::Write),
            ("home/state/run/1.json", Access::Hidden),
            ("home/state/run/2", Access::Hidden),
        ],
    );
}

#[test]
fn the_most_specific_path_wins_and_of_equals_the_stricter() {
    let config = HostConfig::new().readable("~/data/private/public").hidden("~/data/private").writable("~/data");
    Fixture::new().expect(
        config.writable("a/b").readable("a/b").hidden(".env").readable("absent"),
        &[
            ("home/data/x", Access::Write),
            ("home/data/private/x", Access::Hidden),
            ("home/data/private/public/x", Access::Read),
            ("home/data/private-not/x", Access::Write),
            ("home/project/a/b/x", Access::Read),
            ("home/project/.env", Access::Hidden),
        ],
    );
}

#[test]
fn credentials_and_our_state_stay_hidden_in_a_readable_home() {
    let fixture = Fixture::new();
    let hidden =
        ["home/.ssh/id_ed25519", "home/.cargo/credentials.toml", "home/state/run/2"].map(|path| (path, Access::Hidden));
    fixture.expect(HostConfig::new().readable("~"), &hidden);
    fixture.expect(HostConfig::new().readable("~"), &[("home/data", Access::Read)]);
    for config in
        [HostConfig::new().readable("~/.ssh"), HostConfig::new().writable("~"), HostConfig::new().writable("/")]
    {
        assert_eq!(fixture.refusal(config), ErrorKind::Forbidden);
    }
    assert_eq!(fixture.refusal(HostConfig::new().readable("~/absent")), ErrorKind::NotFound);
    assert_eq!(fixture.refusal(HostConfig::new().hidden("/dev/null")), ErrorKind::Unsupported);
    assert_eq!(fixture.refusal(HostConfig::new().hidden("~/project")), ErrorKind::InvalidInput);
}

#[test]
fn the_user_s_own_home_stays_protected_when_the_settings_name_another() {
    let fixture = Fixture::new();
    std::fs::create_dir_all(fixture.path("own-home/.ssh")).unwrap();
    let readable = |path| HostConfig::new().readable(fixture.path(path));
    fixture.expect(readable(""), &[("other", Access::Read), ("own-home/diary", Access::Hidden)]);
    fixture.expect(readable("own-home"), &[("own-home/diary", Access::Read), ("own-home/.ssh/id", Access::Hidden)]);
    assert_eq!(fixture.refusal(HostConfig::new().writable(fixture.path("own-home"))), ErrorKind::Forbidden);
}

#[test]
fn a_pattern_is_refused_rather_than_left_to_hide_nothing() {
    let fixture = Fixture::new();
    for pattern in ["*.env", "**/.env", "~/data/*", ".en?", "$HOME/data", "~user/data"] {
        assert_eq!(fixture.refusal(HostConfig::new().hidden(pattern)), ErrorKind::InvalidInput, "{pattern}");
    }
    std::fs::write(fixture.path("home/project/$real*"), "").unwrap();
    fixture.expect(HostConfig::new().hidden("$real*").hidden("~/absent"), &[("home/project/$real*", Access::Hidden)]);
}

#[test]
fn a_readable_root_leaves_the_home_and_the_devices_hidden() {
    let expected = [("/srv/file", Access::Read), ("/dev/sda", Access::Hidden), ("home/data", Access::Hidden)];
    Fixture::new().expect(HostConfig::new().readable("/"), &expected);
}

#[test]
fn credentials_that_are_linked_into_the_workspace_stay_hidden() {
    let fixture = Fixture::new();
    symlink("project/a", fixture.path("home/.aws")).unwrap();
    fixture.expect(HostConfig::new(), &[("home/project/a/credentials", Access::Hidden)]);
}

#[test]
fn a_grant_does_not_follow_a_link_in_the_workspace() {
    let fixture = Fixture::new();
    symlink("../data", fixture.path("home/project/target")).unwrap();
    assert_eq!(fixture.refusal(HostConfig::new().writable("target")), ErrorKind::Forbidden);
}

#[test]
fn only_the_exact_approved_folders_are_admitted() {
    let mut fixture = Fixture::new();
    symlink("home/project", fixture.path("link")).unwrap();
    let config = HostConfig::new().approved_folders([fixture.path("link")]);
    assert!(fixture.policy(config.clone()).is_ok());
    assert_eq!(fixture.refusal(HostConfig::new().approved_folders([""; 0])), ErrorKind::Forbidden);
    fixture.request.workspace = fixture.path("home/project/a");
    assert_eq!(fixture.refusal(config), ErrorKind::Forbidden);
}

#[test]
#[cfg(target_os = "linux")]
fn a_folder_that_commands_could_not_change_is_refused() {
    let mut fixture = Fixture::new();
    fixture.request.workspace = fixture.path("home/project/a/b");
    std::fs::set_permissions(&fixture.request.workspace, std::os::unix::fs::PermissionsExt::from_mode(0o555)).unwrap();
    assert_eq!(fixture.refusal(HostConfig::new()), ErrorKind::PermissionDenied);
    fixture.request.read_only = true;
    assert!(fixture.policy(HostConfig::new()).is_ok());
}

#[test]
fn the_environment_is_clean_and_the_path_has_only_what_is_visible() {
    let fixture = Fixture::new();
    let variables = fixture.policy(HostConfig::new()).unwrap().environment;
    assert!(variables["PATH"].starts_with(&format!("{}:/usr/bin", fixture.path("home/.cargo/bin").display())));
    assert!(!variables.contains_key("API_TOKEN"));
    for name in ["HOME", "TMPDIR", "CARGO_HOME", "XDG_CACHE_HOME"] {
        assert!(Path::new(&variables[name]).starts_with(&fixture.request.private), "{name}");
    }
}

#[test]
fn a_worktree_s_git_folder_is_opened_only_if_it_points_back() {
    let mut fixture = Fixture::new();
    let git = "git init -q main && cd main && git -c user.name=a -c user.email=a@example.com commit -qm a --allow-empty \
        && git worktree add -q ../linked";
    let mut shell = Command::new("sh");
    assert!(
        shell
            .args(["-c", git])
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .current_dir(fixture.path("home"))
            .status()
            .unwrap()
            .success()
    );

    fixture.request.workspace = fixture.path("home/linked");
    let paths = ["home/linked/.git", "home/main/.git/config"];
    fixture.expect(HostConfig::new(), &paths.map(|path| (path, Access::Read)));
    fixture.request.allow_commits = true;
    fixture.expect(HostConfig::new(), &paths.map(|path| (path, Access::Write)));

    std::fs::copy(fixture.path("home/linked/.git"), fixture.path("home/data/.git")).unwrap();
    fixture.request.workspace = fixture.path("home/data");
    fixture.expect(HostConfig::new(), &[("home/main/.git/config", Access::Hidden)]);
}

#[test]
fn paths_resolve_as_the_kernel_resolves_them() {
    let fixture = Fixture::new();
    symlink("home/project/a/b", fixture.path("deep")).unwrap();
    symlink("loop", fixture.path("loop")).unwrap();
    let found = resolve(&fixture.path("deep/../absent/more")).unwrap();
    assert_eq!((found.path, found.kind), (fixture.path("home/project/a/absent/more"), Kind::Missing));
    assert_eq!(found.links, [Link { location: fixture.path("deep"), target: "home/project/a/b".into() }]);
    assert!(resolve(&fixture.path("loop")).is_err());
    assert!(resolve(&fixture.path("absent/../home")).is_err());
}
