//! Folders of this machine as the workspace.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use sandbox_core::{ErrorKind, SandboxSpec, Workspace};
use sandbox_docker::DockerConfig;

use crate::support::*;

/// A folder that is not root's, whoever runs the tests.
fn users_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    if folder.path().metadata().unwrap().uid() == 0 {
        chown(&folder, Some(4321), Some(4322)).unwrap();
    }
    folder
}

fn spec_for(folder: &Path, image: sandbox_core::PinnedImage) -> SandboxSpec {
    SandboxSpec::new().image(image).workspace(Workspace::Folder(folder.into()))
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn files_stay_the_owners_and_git_is_read_only_unless_commits_are_allowed() {
    let (folder, runner) = (users_folder(), runner(DockerConfig::new()).await);
    let spec = spec_for(folder.path(), debian().await);
    let commit = "git -c user.name=Test -c user.email=test@example.com commit -q --allow-empty -m test";

    let sandbox = runner.create(spec.clone().allow_commits(true)).await.unwrap();
    stdout(&sandbox, &format!("git init -q && touch file .git/hooks/made && {commit}")).await;
    sandbox.destroy().await.unwrap();
    let owner = |path: &Path| path.metadata().map(|metadata| (metadata.uid(), metadata.gid())).unwrap();
    assert_eq!(owner(&folder.path().join("file")), owner(folder.path()));

    let sandbox = runner.create(spec).await.unwrap();
    // The image has names of its own for uid 0, which a rootless daemon makes of the owner, and for 65534.
    let name = match stdout(&sandbox, "id -u").await.as_str() {
        "0" => "root",
        "65534" => "nobody",
        _ => "sandbox",
    };
    assert_eq!(stdout(&sandbox, "whoami").await, name);
    assert_eq!(stdout(&sandbox, "touch file && git status --short").await, "?? file");
    for change in [commit, "touch .git/hooks/pre-commit", "mv .git elsewhere", "ln .git/config alias", "chmod 777 .git"]
    {
        assert!(!succeeds(&sandbox, change).await, "{change}");
    }
    assert_eq!(sandbox.write(".git/config", "").await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_folder_that_the_daemon_cannot_see_is_an_error() {
    let (empty, full, other) = (users_folder(), users_folder(), users_folder());
    fs::write(full.path().join("file"), "here").unwrap();
    let test = unique();
    // The mapping stands in for a virtual machine that has something else, or nothing, at the folder's path.
    for (here, there) in
        [(&full, other.path().to_owned()), (&empty, full.path().into()), (&full, other.path().join("none"))]
    {
        let runner = runner(DockerConfig::new().daemon_paths([(here.path(), &*there)])).await;
        let error = runner.create(spec_for(here.path(), busybox().await).label("test", &test)).await.unwrap_err();
        assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains("`daemon_paths`"), "{error:?}");
    }
    assert!(containers_of(&test).await.is_empty());
    assert!(!other.path().join("none").exists());

    let alias = other.path().join("alias");
    std::os::unix::fs::symlink(full.path(), &alias).unwrap();
    let runner = runner(DockerConfig::new().daemon_paths([(full.path(), &*alias)])).await;
    let sandbox = runner.create(spec_for(full.path(), busybox().await)).await.unwrap();
    assert_eq!(stdout(&sandbox, "cat file").await, "here");
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_folder_that_its_owner_cannot_write_is_an_error_unless_read_only() {
    let (folder, runner) = (users_folder(), runner(DockerConfig::new()).await);
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o500)).unwrap();
    let spec = spec_for(folder.path(), busybox().await);
    assert_eq!(runner.create(spec.clone()).await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    let sandbox = runner.create(spec.read_only(true)).await.unwrap();
    assert!(!succeeds(&sandbox, "chmod 700 .").await);
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_folder_of_roots_needs_the_installations_consent() {
    let parent = tempfile::tempdir().unwrap();
    let mount = format!("--volume={}:/parent", parent.path().display());
    docker(&["run", "--rm", "--network=none", &mount, "sandbox-runner-test:busybox", "mkdir", "/parent/roots"]).await;
    let spec = spec_for(&parent.path().join("roots"), busybox().await);

    let error = runner(DockerConfig::new()).await.create(spec.clone()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Forbidden && error.to_string().contains("`allow_root_folders`"), "{error}");
    let runner = runner(DockerConfig::new().allow_root_folders(true)).await;
    let sandbox = runner.create(spec.clone()).await.unwrap();
    assert_eq!(stdout(&sandbox, "echo $(id -u) $(grep CapEff /proc/self/status)").await, "0 CapEff: 0000000000000000");
    assert!(!succeeds(&sandbox, "touch /bin/new || touch /etc/new || cat /proc/1/environ").await);
    stdout(&sandbox, "chmod 555 .").await;
    assert_eq!(runner.create(spec).await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    sandbox.destroy().await.unwrap();
}
