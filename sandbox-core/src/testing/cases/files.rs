//! Single files.

use std::io;

use futures::{StreamExt, stream};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use crate::{
    ErrorKind, FileKind, Sandbox,
    testing::fixture::{Fixture, eventually, kind, noise, stdout},
};

cases![
    content_comes_back_exactly,
    odd_names_come_back_exactly,
    writes_keep_the_mode_and_belong_to_the_commands_user,
    writes_go_through_links,
    failed_write_keeps_the_old_file,
    dropped_write_keeps_the_old_file,
    wrong_paths_are_typed_errors,
    stat_and_list_describe_entries,
    mkdir_rename_and_remove,
];

pub(super) async fn names(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    sandbox.list(folder).await.unwrap().into_iter().map(|entry| entry.name).collect()
}

async fn content_comes_back_exactly(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for content in [noise(50 << 20), b"a\r\nb\r\n".to_vec(), Vec::new()] {
        sandbox.write("deep/er/file", &content).await.unwrap();
        assert!(sandbox.read("deep/er/file").await.unwrap() == content, "{} bytes", content.len());
    }
    for content in [noise(1_000_003), Vec::new()] {
        sandbox.write_from("streamed", io::Cursor::new(content.clone())).await.unwrap();
        let mut read = Vec::new();
        sandbox.reader("streamed").await.unwrap().read_to_end(&mut read).await.unwrap();
        assert!(read == content, "{} bytes", content.len());
    }
}

async fn odd_names_come_back_exactly(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let mut odd =
        ["a b", "it's \"x\"", "line\nbreak", "\nends\n", "-rf", "$(touch made)", "*", "é%20&#?+", "back\\slash"];
    for name in odd {
        sandbox.write(name, name).await.unwrap();
        assert_eq!(sandbox.read(name).await.unwrap(), name.as_bytes());
    }
    odd.sort_unstable();
    assert_eq!(names(&sandbox, ".").await, odd);
    sandbox.remove("*").await.unwrap();
    assert_eq!(names(&sandbox, ".").await.len(), odd.len() - 1);
}

async fn writes_keep_the_mode_and_belong_to_the_commands_user(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("new/script", "#!/bin/sh\necho one").await.unwrap();
    assert_eq!(sandbox.stat("new/script").await.unwrap().mode & 0o711, 0o600);
    assert_eq!(stdout(&sandbox, "chmod 750 new/script && touch new/beside && new/script").await, "one\n");
    sandbox.write("new/script", "#!/bin/sh\necho two").await.unwrap();
    assert_eq!(sandbox.stat("new/script").await.unwrap().mode, 0o750);
    assert_eq!(stdout(&sandbox, "new/script").await, "two\n");
}

async fn writes_go_through_links(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    stdout(&sandbox, "mkdir real; echo old >real/file; ln -s real/file link").await;
    sandbox.write("link", "new").await.unwrap();
    assert_eq!(sandbox.read("real/file").await.unwrap(), b"new");
    assert_eq!(sandbox.read("link").await.unwrap(), b"new");
    assert_eq!(sandbox.stat("link").await.unwrap().kind, FileKind::Link);
}

async fn failed_write_keeps_the_old_file(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("file", "old").await.unwrap();
    let source = stream::iter([Ok(io::Cursor::new(noise(1 << 20))), Err(io::Error::other("the source broke"))]);
    let error = sandbox.write_from("file", StreamReader::new(source)).await.unwrap_err();
    assert!(format!("{error:#}").contains("the source broke"), "{error:#}");
    assert_eq!(sandbox.read("file").await.unwrap(), b"old");
    eventually("no temporary file was left", || async { names(&sandbox, ".").await == ["file"] }).await;
}

async fn dropped_write_keeps_the_old_file(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("file", "old").await.unwrap();
    let (sent, all_sent) = tokio::sync::oneshot::channel();
    let stall = stream::once(async {
        sent.send(()).ok();
        std::future::pending().await
    });
    let source = stream::iter([io::Result::Ok(io::Cursor::new(noise(4 << 20)))]).chain(stall);
    tokio::select! {
        written = sandbox.write_from("file", StreamReader::new(source)) => panic!("it ended: {written:?}"),
        _ = all_sent => {}
    }
    eventually("no temporary file was left", || async { names(&sandbox, ".").await == ["file"] }).await;
    assert_eq!(sandbox.read("file").await.unwrap(), b"old");
}

async fn wrong_paths_are_typed_errors(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let fifo =
        stdout(&sandbox, r#"mkdir folder; touch file; f=${TMPDIR:-/tmp}/fifo; mkfifo "$f"; printf %s "$f""#).await;
    assert_eq!(kind(sandbox.read("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(sandbox.reader("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(sandbox.stat("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(sandbox.list("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(sandbox.pack("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(sandbox.rename("missing", "other").await), ErrorKind::NotFound);
    for path in ["folder", &fifo, "/dev/zero"] {
        assert_eq!(kind(sandbox.read(path).await), ErrorKind::WrongFileType, "{path}");
    }
    for path in ["folder", &fifo] {
        assert_eq!(kind(sandbox.write(path, "x").await), ErrorKind::WrongFileType, "{path}");
    }
    assert_eq!(kind(sandbox.list("file").await), ErrorKind::WrongFileType);
    assert_eq!(kind(sandbox.mkdir("file").await), ErrorKind::Conflict);
    assert_eq!(kind(sandbox.read("a\0b").await), ErrorKind::InvalidInput);
    assert_eq!(kind(sandbox.remove(".").await), ErrorKind::InvalidInput);
}

async fn stat_and_list_describe_entries(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    stdout(&sandbox, "mkdir -m 700 b; printf 12345 >.a; chmod 640 .a; TZ=UTC touch -t 200109090146.40 .a; ln -s no c")
        .await;
    let entries = sandbox.list(".").await.unwrap();
    let kinds: Vec<_> = entries.iter().map(|entry| (&*entry.name, entry.metadata.kind)).collect();
    assert_eq!(kinds, [(".a", FileKind::File), ("b", FileKind::Folder), ("c", FileKind::Link)]);
    let file = sandbox.stat(&format!("{}/.a", sandbox.workspace())).await.unwrap();
    let modified = file.modified.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs();
    assert_eq!((file.size, file.mode, modified), (5, 0o640, 1_000_000_000));
    assert_eq!(entries[0].metadata, file);
    assert_eq!(sandbox.list("b").await.unwrap(), []);
}

async fn mkdir_rename_and_remove(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for _ in 0..2 {
        sandbox.mkdir("a/b").await.unwrap();
    }
    sandbox.write("one", "1").await.unwrap();
    sandbox.write("a/b/two", "2").await.unwrap();
    assert_eq!(kind(sandbox.rename("one", "a").await), ErrorKind::Conflict);
    sandbox.rename("one", "a/b/two").await.unwrap();
    sandbox.rename("a", "new/a").await.unwrap();
    assert_eq!(sandbox.read("new/a/b/two").await.unwrap(), b"1");

    stdout(&sandbox, "ln -s new link; chmod 500 new/a/b").await;
    sandbox.remove("link").await.unwrap();
    assert_eq!(names(&sandbox, "new").await, ["a"], "a link is removed, not followed");
    for _ in 0..2 {
        sandbox.remove("new").await.unwrap();
    }
    assert_eq!(sandbox.list(".").await.unwrap(), []);
}
