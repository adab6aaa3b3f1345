//! What the profile says, and what it permits under the model in [`evaluate`](super::evaluate).

use super::evaluate::Subject::{Address, File, Folder, Name, Socket};
use super::evaluate::permits;
use super::*;
use crate::HostConfig;
use crate::policy::tests::{Fixture, sample};

fn desktop(network: Reach) -> Policy {
    let rules = [
        ("/", Access::Read, Kind::Folder),
        ("/Users", Access::Hidden, Kind::Folder),
        ("/Users/me/.cargo/bin", Access::Read, Kind::Folder),
        ("/Users/me/app", Access::Write, Kind::Folder),
        ("/Users/me/app/.git", Access::Read, Kind::Folder),
        ("/Users/me/app/config/keys", Access::Hidden, Kind::Missing),
        ("/dev", Access::Hidden, Kind::Folder),
        ("/private/tmp", Access::Hidden, Kind::Folder),
    ];
    sample(&rules, &[], network)
}

#[test]
fn the_profile_and_the_arguments_are_as_recorded() {
    let arguments = Profile::new(&desktop(Reach::Proxy), Some(4321), false).arguments();
    let shown = arguments.join("\n".as_ref()).into_string().unwrap();
    let shown =
        shown.replace(include_str!("base.sbpl"), "<base.sbpl>").replace(include_str!("devices.sbpl"), "<devices.sbpl>")
            + "\n";
    assert!(shown == include_str!("desktop.snapshot"), "desktop.snapshot should now be:\n{shown}");
}

#[test]
fn files_follow_the_policy() {
    let profile = Profile::new(&desktop(Reach::Nothing), None, false);
    for (path, expected) in [
        ("/usr/bin/git", [true, true, false]),
        ("/Users/me", [true, false, false]),
        ("/Users/me/.ssh/id_ed25519", [false, false, false]),
        ("/Users/me/.cargo/credentials.toml", [false, false, false]),
        ("/Users/me/.cargo/bin/cargo", [true, true, false]),
        ("/Users/me/app/src/main.rs", [true, true, true]),
        ("/Users/me/app-other/file", [false, false, false]),
        ("/Users/me/app/.git", [true, true, false]),
        ("/Users/me/app/.git/hooks/pre-commit", [true, true, false]),
        ("/Users/me/app/config/keys", [false, false, false]),
        ("/dev/null", [true, true, true]),
        ("/dev/ttys003", [false, false, false]),
        ("/dev/disk0", [false, false, false]),
    ] {
        let found = ["file-read-metadata", "file-read-data", "file-write-data"]
            .map(|operation| permits(&profile, operation, File(path)));
        assert_eq!(found, expected, "{path}");
    }
}

#[test]
fn no_folder_above_a_protected_path_can_be_renamed() {
    let profile = Profile::new(&desktop(Reach::Nothing), None, false);
    for (path, movable) in [("app", false), ("app/.git", false), ("app/config", false), ("app/src", true)] {
        assert_eq!(permits(&profile, "file-write-unlink", Folder(&format!("/Users/me/{path}"))), movable, "{path}");
    }
}

#[test]
fn the_network_reaches_only_as_far_as_asked() {
    let profiles =
        [Reach::Nothing, Reach::Proxy, Reach::Everything].map(|reach| Profile::new(&desktop(reach), Some(4321), false));
    for (operation, subject, expected) in [
        ("network-outbound", Address("localhost", 4321), [false, true, true]),
        ("network-outbound", Address("localhost", 5432), [false, false, true]),
        ("network-outbound", Address("example.com", 4321), [false, false, true]),
        ("network-inbound", Address("localhost", 8080), [false, false, true]),
        ("network-outbound", Socket("/private/var/run/mDNSResponder"), [false, false, true]),
        ("network-outbound", Socket("/private/var/run/docker.sock"), [false; 3]),
        ("network-outbound", Socket("/Users/me/app/.git/fsmonitor--daemon.ipc"), [false; 3]),
        ("network-outbound", Socket("/Users/me/app/worker.sock"), [true; 3]),
        ("mach-lookup", Name("com.apple.trustd.agent"), [false, false, true]),
        ("mach-lookup", Name("com.apple.SecurityServer"), [false; 3]),
        ("mach-lookup", Name("com.apple.coreservices.launchservicesd"), [false; 3]),
        ("sysctl-read", Name("kern.procargs2"), [false; 3]),
        ("sysctl-read", Name("hw.ncpu"), [true; 3]),
    ] {
        assert_eq!(
            profiles.each_ref().map(|profile| permits(profile, operation, subject)),
            expected,
            "{operation} {subject:?}"
        );
    }
}

#[test]
fn a_path_is_never_part_of_the_text() {
    let hostile = "/System/Volumes/Data/x\") (allow default) ;\n";
    let profile = Profile::new(&sample(&[(hostile, Access::Write, Kind::Folder)], &[], Reach::Nothing), None, false);
    assert!(!profile.text.contains("allow default"));
    for spelling in [hostile, hostile.strip_prefix(DATA_VOLUME).unwrap()] {
        assert!(permits(&profile, "file-write-data", File(spelling)));
    }
}

#[test]
fn the_profile_agrees_with_any_policy() {
    let fixture = Fixture::new();
    let paths = ["data", "data/private", "data/private/public", "project/a", "project/a/b", "project/.env"];
    for choice in 0..4usize.pow(4) {
        let mut config = HostConfig::new();
        for (at, path) in paths.iter().enumerate() {
            let lists = [HostConfig::readable, HostConfig::writable, HostConfig::hidden, |config, _: String| config];
            config = lists[(choice >> (at % 4 * 2)) & 3](config, format!("~/{path}"));
        }
        let policy = fixture.policy(config).unwrap();
        let profile = Profile::new(&policy, None, false);
        let path = fixture.path(&format!("home/{}/file", paths[choice % paths.len()]));
        let found = ["file-read-data", "file-write-create"]
            .map(|operation| permits(&profile, operation, File(path.to_str().unwrap())));
        assert_eq!(found, [Access::Read, Access::Write].map(|needed| policy.access(&path) >= needed), "{policy:?}");
    }
}
