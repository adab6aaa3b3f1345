//! Folders in and out.

use std::fs;

use super::files::names;
use crate::{
    ErrorKind, Size,
    testing::fixture::{Fixture, kind, stdout},
};

cases![folder_survives_a_round_trip, links_out_are_neither_followed_nor_copied, copy_out_is_bounded];

async fn folder_survives_a_round_trip(fixture: Fixture) {
    let (sandbox, local) = (fixture.sandbox().await, tempfile::tempdir().unwrap());
    let long = "n".repeat(150);
    let make = format!(
        "mkdir -p a/empty a/{long}; cd a; echo 'echo ran' >run; chmod 751 run; seq 1 99999 >{long}/{long}; \
         ln -s {long}/{long} link; ln run twin; : >'-odd name'"
    );
    stdout(&sandbox, &make).await;
    let out = sandbox.copy_out("a", local.path(), Size::mib(1)).await.unwrap();
    assert_eq!((out.entries, out.skipped.len()), (7, 0));
    assert_eq!(fs::read(local.path().join("run")).unwrap(), b"echo ran\n");

    assert_eq!(sandbox.copy_in(local.path(), "b/c").await.unwrap().entries, 7);
    assert_eq!(names(&sandbox, "b/c").await, names(&sandbox, "a").await);
    assert_eq!(sandbox.stat("b/c/run").await.unwrap().mode, 0o751);
    let check = "[ -d b/c/empty ] && [ -L b/c/link ] && touch b/c/empty/mine && tail -n 1 b/c/link && cat b/c/twin";
    assert_eq!(stdout(&sandbox, check).await, "99999\necho ran\n");
}

async fn links_out_are_neither_followed_nor_copied(fixture: Fixture) {
    let (sandbox, outside) = (fixture.sandbox().await, tempfile::tempdir().unwrap());
    let (secret, local) = (outside.path().join("secret"), outside.path().join("local"));
    fs::write(&secret, "kept").unwrap();
    stdout(&sandbox, &format!("mkdir a; cd a; ln -s {} far; ln -s ../secret up; echo x >file", secret.display())).await;
    let mut copied = sandbox.copy_out("a", &local, Size::mib(1)).await.unwrap();
    copied.skipped.sort();
    assert_eq!(copied.skipped, ["far", "up"]);
    assert_eq!(fs::read_dir(&local).unwrap().count(), 1);

    #[cfg(unix)]
    {
        // A link that is there already is neither written through nor read through.
        fs::remove_file(local.join("file")).unwrap();
        std::os::unix::fs::symlink("../secret", local.join("file")).unwrap();
        assert_eq!(sandbox.copy_in(&local, "b").await.unwrap().bytes, 0);
        assert_eq!(stdout(&sandbox, "readlink b/file").await, "../secret\n");
        sandbox.copy_out("a", &local, Size::mib(1)).await.unwrap();
        assert_eq!(fs::read(local.join("file")).unwrap(), b"x\n");
    }
    assert_eq!(fs::read(&secret).unwrap(), b"kept");
}

async fn copy_out_is_bounded(fixture: Fixture) {
    let (sandbox, local) = (fixture.sandbox().await, tempfile::tempdir().unwrap());
    stdout(&sandbox, "dd if=/dev/zero of=big bs=1048576 count=4").await;
    assert_eq!(kind(sandbox.copy_out(".", local.path(), Size::mib(1)).await), ErrorKind::TooLarge);
    assert_eq!(kind(sandbox.copy_in(local.path().join("missing"), "x").await), ErrorKind::NotFound);
    assert_eq!(stdout(&sandbox, "echo alive").await, "alive\n");
}
