//! Where files live: fresh, named and host workspaces, and the project's cache.

use std::fs;

use crate::{
    Capability, ErrorKind, SandboxSpec, Workspace,
    testing::fixture::{Fixture, kind, run, stdout},
};

cases![
    fresh_workspaces_are_empty_and_apart,
    read_only_workspace_rejects_writes,
    host_folder_is_shared_and_stays_the_users,
    git_is_read_only_unless_commits_are_allowed,
    unfit_host_folders_are_refused,
    named_workspace_outlives_its_sandbox,
    cache_is_kept_for_its_project_alone,
];

/// A project with a `.git`. If the tests run as root, it is an ordinary user's, unless the backend has no images:
/// commands are then the caller's own processes, and the folder must be the caller's.
pub(super) fn project(fixture: &Fixture) -> (tempfile::TempDir, SandboxSpec) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join(".git/hooks")).unwrap();
    fs::write(folder.path().join("given"), "from outside").unwrap();
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&folder.path().metadata().unwrap()) == 0
        && fixture.runner().capabilities().contains(Capability::Images)
    {
        for path in ["", ".git", ".git/hooks", "given"] {
            std::os::unix::fs::chown(folder.path().join(path), Some(4321), Some(4321)).unwrap();
        }
        fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    }
    let spec = fixture.spec().workspace(Workspace::Folder(folder.path().into()));
    (folder, spec)
}

async fn fresh_workspaces_are_empty_and_apart(fixture: Fixture) {
    let (first, second) = tokio::join!(fixture.sandbox(), fixture.sandbox());
    stdout(&first, r#"touch mine "$HOME/mine""#).await;
    assert_eq!(stdout(&second, r#"ls -A; [ ! -e "$HOME/mine" ]"#).await, "");
    assert!(!first.has_host_folder());
}

async fn read_only_workspace_rejects_writes(fixture: Fixture) {
    let spec = fixture.spec().read_only(true);
    let Some(sandbox) = fixture.create_with(&[Capability::ReadOnlyWorkspace], spec).await else { return };
    stdout(&sandbox, r#"touch "$HOME/control""#).await;
    assert!(!run(&sandbox, "touch file").await.success());
    assert_eq!(kind(sandbox.write("file", "x").await), ErrorKind::PermissionDenied);
    assert_eq!(kind(sandbox.mkdir("folder").await), ErrorKind::PermissionDenied);
}

async fn host_folder_is_shared_and_stays_the_users(fixture: Fixture) {
    let (folder, spec) = project(&fixture);
    let Some(sandbox) = fixture.create_with(&[Capability::HostFolder], spec.allow_commits(true)).await else { return };
    assert!(sandbox.has_host_folder());
    assert_eq!(stdout(&sandbox, "cat given; echo made >by-command").await, "from outside");
    sandbox.write("by-api", "made\n").await.unwrap();
    sandbox.destroy().await.unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4, "the sandbox adds nothing of its own");
    for name in ["by-command", "by-api"] {
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"made\n");
        #[cfg(unix)]
        {
            let owner = |path: &std::path::Path| std::os::unix::fs::MetadataExt::uid(&path.metadata().unwrap());
            let caller = owner(tempfile::tempdir().unwrap().path());
            assert!([owner(folder.path()), caller].contains(&owner(&folder.path().join(name))));
        }
    }
}

async fn git_is_read_only_unless_commits_are_allowed(fixture: Fixture) {
    let (folder, spec) = project(&fixture);
    let needs = [Capability::HostFolder, Capability::ProtectedGit];
    let Some(sandbox) = fixture.create_with(&needs, spec.clone()).await else {
        return assert_eq!(kind(fixture.runner().create(spec).await), ErrorKind::Unsupported);
    };
    for attempt in ["echo x >.git/hooks/pre-commit", "mv .git moved", "rm -rf .git"] {
        assert!(!run(&sandbox, attempt).await.success(), "{attempt}");
    }
    assert_eq!(kind(sandbox.write(".git/hooks/pre-commit", "x").await), ErrorKind::PermissionDenied);
    assert!(sandbox.rename(".git", "moved").await.is_err());
    assert_eq!(fs::read_dir(folder.path().join(".git/hooks")).unwrap().count(), 0);

    stdout(&fixture.create(spec.allow_commits(true)).await, "echo x >.git/hooks/pre-commit").await;
}

async fn unfit_host_folders_are_refused(fixture: Fixture) {
    let offered = fixture.runner().capabilities().contains(Capability::HostFolder);
    let (folder, _) = project(&fixture);
    for path in [folder.path().join("missing"), folder.path().join("given"), "/".into()] {
        let refusal = kind(fixture.runner().create(fixture.spec().workspace(Workspace::Folder(path))).await);
        assert_eq!(refusal, if offered { ErrorKind::InvalidInput } else { ErrorKind::Unsupported });
    }
}

async fn named_workspace_outlives_its_sandbox(fixture: Fixture) {
    let spec = fixture.spec().workspace(Workspace::Named(fixture.unique_name().into()));
    let Some(first) = fixture.create_with(&[Capability::NamedWorkspace], spec.clone()).await else { return };
    first.write("kept", "yes").await.unwrap();
    first.destroy().await.unwrap();
    let second = fixture.create(spec).await;
    assert_eq!(stdout(&second, "cat kept && rm kept").await, "yes");
    second.destroy().await.unwrap();
    for _ in 0..2 {
        fixture.runner().remove_workspace(fixture.unique_name()).await.unwrap();
    }
}

async fn cache_is_kept_for_its_project_alone(fixture: Fixture) {
    let spec = fixture.spec().cache_env("STORE", "/cache/store");
    let [ours, theirs] = ["our project/é", "theirs"].map(|name| format!("{} {name}", fixture.unique_name()));
    let Some(first) = fixture.create_with(&[Capability::ProjectCache], spec.clone().project(&ours)).await else {
        return;
    };
    stdout(&first, r#"mkdir -p "$STORE" && echo kept >"$STORE/file""#).await;
    first.destroy().await.unwrap();
    for (spec, sees) in [(spec.clone().project(&ours), true), (spec.clone().project(&theirs), false), (spec, false)] {
        let sandbox = fixture.create(spec).await;
        assert_eq!(run(&sandbox, r#"cat "$STORE/file""#).await.success(), sees);
        sandbox.destroy().await.unwrap();
    }
    for project in [ours, theirs] {
        fixture.runner().remove_cache(&project).await.unwrap();
    }
}
