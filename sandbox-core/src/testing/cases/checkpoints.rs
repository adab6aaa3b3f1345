//! Checkpoints, attachments and artefacts.

use std::{fs, time::Duration};

use super::{files::names, workspaces::project};
use crate::{
    Capability, ErrorKind, Sandbox, Size,
    agent::{Artefacts, Attachments, ChangeKind, Checkpoint},
    testing::fixture::{Fixture, kind, stdout},
};

cases![
    restore_and_fork_bring_back_every_kind_of_entry,
    a_restore_that_fails_or_is_cut_off_loses_nothing,
    a_users_folder_is_restored_only_on_request,
    attachments_and_artefacts_stay_within_their_limits,
];

const LIMIT: Size = Size::mib(64);

async fn changes(checkpoint: &Checkpoint, sandbox: &Sandbox) -> Vec<(String, ChangeKind)> {
    checkpoint.changes(sandbox).await.unwrap().into_iter().map(|change| (change.path, change.kind)).collect()
}

async fn restore_and_fork_bring_back_every_kind_of_entry(fixture: Fixture) {
    let (sandbox, local) = (fixture.sandbox().await, tempfile::tempdir().unwrap());
    let long = "n".repeat(150);
    let make = format!(
        "mkdir -p empty sealed/in .git/{long}; echo 'echo ran' >run; chmod 751 run; echo aaa >same-size; : >touched; \
         echo deep >.git/{long}/{long}; ln -s /nowhere link; ln run twin; : >'-odd\nname'; echo x >sealed/in/file; \
         chmod 555 sealed/in sealed"
    );
    stdout(&sandbox, &make).await;
    let file = local.path().join("new-folder/first.tar");
    Checkpoint::save(&sandbox, &file, LIMIT).await.unwrap();
    let checkpoint = Checkpoint::open(&file).await.unwrap();
    assert_eq!(changes(&checkpoint, &sandbox).await, []);

    let change = "cp -p same-size was; echo bbb >same-size; touch -r was same-size; rm was; touch -t 200101010000 touched; \
                  chmod 700 run; rmdir empty; rm link; ln -s elsewhere link; mkdir added; : >added/.file";
    stdout(&sandbox, change).await;
    let (added, modified) = (ChangeKind::Added, ChangeKind::Modified);
    let expected = [
        ("added", added),
        ("added/.file", added),
        ("empty", ChangeKind::Removed),
        ("link", modified),
        ("run", modified),
        ("same-size", modified),
        ("twin", modified),
    ];
    assert_eq!(changes(&checkpoint, &sandbox).await, expected.map(|(path, kind)| (path.to_owned(), kind)));

    let fork = checkpoint.fork(fixture.runner(), fixture.spec()).await.unwrap();
    checkpoint.restore(&sandbox).await.unwrap();
    for sandbox in [&sandbox, &fork] {
        assert_eq!(changes(&checkpoint, sandbox).await, []);
        let check = "[ -d empty ] && [ ! -e added ] && readlink link && cat same-size twin .git/*/* sealed/in/file";
        assert_eq!(stdout(sandbox, check).await, "/nowhere\naaa\necho ran\ndeep\nx\n");
        assert_eq!(sandbox.stat("run").await.unwrap().mode, 0o751);
        assert_eq!(sandbox.stat("sealed").await.unwrap().mode & 0o777, 0o555);
    }
}

async fn a_restore_that_fails_or_is_cut_off_loses_nothing(fixture: Fixture) {
    let (sandbox, local) = (fixture.sandbox().await, tempfile::tempdir().unwrap());
    let path = |name: &str| local.path().join(name);
    stdout(&sandbox, "echo old >a; seq 1 200000 >big").await;
    let old = Checkpoint::save(&sandbox, path("old"), LIMIT).await.unwrap();
    // A save that fails leaves the earlier file, and nothing beside it.
    assert_eq!(kind(Checkpoint::save(&sandbox, path("old"), Size::kib(64)).await), ErrorKind::TooLarge);
    assert_eq!(fs::read_dir(local.path()).unwrap().count(), 1);
    stdout(&sandbox, "echo new >a; rm big; echo new >b").await;
    let new = Checkpoint::save(&sandbox, path("new"), LIMIT).await.unwrap();

    let whole = fs::read(old.path()).unwrap();
    fs::write(old.path(), &whole[..2048]).unwrap();
    assert_eq!(kind(old.restore(&sandbox).await), ErrorKind::Corrupt);
    fs::write(old.path(), [&whole[..1024], &vec![b'x'; whole.len() - 1024]].concat()).unwrap();
    old.restore(&sandbox).await.unwrap_err();
    assert_eq!(stdout(&sandbox, "ls -A; cat a").await, "a\nb\nnew\n");
    fs::write(old.path(), whole).unwrap();

    // What a swap leaves if it is killed while the present files go out, and while the restored ones come in.
    let stage = "s=.sandbox-runner-restore; mkdir -p $s/new";
    for wreck in ["$s/old; echo other >$s/new/a; mv a $s/old", "$s/replaced; echo other >$s/replaced/b; mv b $s/new"] {
        stdout(&sandbox, &format!("{stage} {wreck}")).await;
        assert_eq!(changes(&new, &sandbox).await, []);
    }

    for milliseconds in [2, 20, 200] {
        let _ = tokio::time::timeout(Duration::from_millis(milliseconds), old.restore(&sandbox)).await;
        if !changes(&new, &sandbox).await.is_empty() {
            assert_eq!(changes(&old, &sandbox).await, []);
        }
    }
}

async fn a_users_folder_is_restored_only_on_request(fixture: Fixture) {
    let ((folder, spec), local) = (project(&fixture), tempfile::tempdir().unwrap());
    let spec = spec.allow_commits(!fixture.runner().capabilities().contains(Capability::ProtectedGit));
    let Some(sandbox) = fixture.create_with(&[Capability::HostFolder], spec.clone()).await else { return };
    let checkpoint = Checkpoint::save(&sandbox, local.path().join("saved"), LIMIT).await.unwrap();
    stdout(&sandbox, "echo edited >given; : >added").await;
    fs::write(folder.path().join(".git/HEAD"), "a later commit").unwrap();

    assert_eq!(kind(checkpoint.restore(&sandbox).await), ErrorKind::Forbidden);
    assert_eq!(kind(checkpoint.fork(fixture.runner(), spec).await), ErrorKind::Forbidden);
    assert_eq!(names(&sandbox, ".").await, [".git", "added", "given"]);
    checkpoint.restore_over_folder(&sandbox).await.unwrap();
    assert_eq!(names(&sandbox, ".").await, [".git", "given"]);
    assert_eq!(fs::read(folder.path().join("given")).unwrap(), b"from outside");
    assert_eq!(fs::read(folder.path().join(".git/HEAD")).unwrap(), b"a later commit");
}

async fn attachments_and_artefacts_stay_within_their_limits(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let attachments = Attachments::new().max_file(Size::bytes(6)).max_total(Size::bytes(10));
    let add = |name, content: &'static str| attachments.add(&sandbox, name, content.as_bytes());
    assert_eq!(kind(add("big.txt", "1234567").await), ErrorKind::TooLarge);
    assert_eq!(add("../a b.txt", "123456").await.unwrap(), "attachments/a_b.txt");
    assert_eq!(kind(add("late.txt", "12345").await), ErrorKind::TooLarge);
    assert_eq!(add("a b.txt", "1234").await.unwrap(), "attachments/a_b-2.txt");
    assert_eq!(stdout(&sandbox, "cat attachments/a_b.txt; ls attachments | grep -c txt").await, "1234562\n");

    let make = "mkdir -p out/deep; cd out; echo 1 >a.png; seq 1 999 >big.png; echo 2 >deep/b.png; echo 3 >c.txt; \
                ln -s /etc/passwd link.png; ln -s /etc etc; echo 4 >z.png";
    stdout(&sandbox, make).await;
    let wanted = Artefacts::matching(["out/**/*.png", "passwd"]).unwrap().max_file(Size::kib(1)).max_files(2);
    let collected = wanted.collect(&sandbox).await.unwrap();
    let files: Vec<_> = collected.files.iter().map(|file| (file.path.as_str(), &file.content[..])).collect();
    assert_eq!(files, [("out/a.png", &b"1\n"[..]), ("out/deep/b.png", b"2\n")]);
    let skipped: Vec<_> = collected.skipped.iter().map(|(path, why)| (path.as_str(), why.kind())).collect();
    let (large, link) = (ErrorKind::TooLarge, ErrorKind::WrongFileType);
    assert_eq!(skipped, [("out/big.png", large), ("out/link.png", link), ("out/z.png", large)]);
    assert_eq!(kind(Artefacts::matching(["../*"])), ErrorKind::InvalidInput);
}
