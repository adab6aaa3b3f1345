//! File operations and archives.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_core::backend::{Instance, Upload};
use sandbox_core::{Error, ErrorKind, FileKind, Result};

use crate::support::*;

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

async fn unpack(guest: &Guest, folder: &str, archive: Vec<u8>) -> Result<()> {
    soon(guest.client.unpack(&guest.path(folder), Upload::from_bytes(archive.into()))).await
}

#[tokio::test]
async fn content_survives_at_every_size() {
    let guest = Guest::plain().await;
    for length in [0, 1, (128 << 10) - 1, 128 << 10, (128 << 10) + 1, 256 << 10, (256 << 10) + 1, 9_000_001] {
        let content = noise(length);
        soon(guest.write("a/-b \n'c", content.clone())).await.unwrap();
        assert!(soon(guest.read("a/-b \n'c")).await.unwrap() == content, "{length}");
    }
    assert_eq!(guest.client.list(&guest.path("a")).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_write_follows_links_and_keeps_the_mode() {
    let guest = Guest::plain().await;
    symlink("real/script", guest.path("link")).unwrap();
    guest.write("link", "old").await.unwrap();
    fs::set_permissions(guest.path("real/script"), Permissions::from_mode(0o777)).unwrap();
    guest.write("link", "new").await.unwrap();
    let stat = async |name| guest.client.stat(&guest.path(name)).await.unwrap();
    assert_eq!(stat("link").await.kind, FileKind::Link);
    assert_eq!((stat("real/script").await.mode, guest.read("real/script").await.unwrap()), (0o777, b"new".to_vec()));
}

#[tokio::test]
async fn a_write_that_fails_or_is_dropped_changes_nothing() {
    let guest = Guest::plain().await;
    guest.write("file", "old").await.unwrap();
    let (path, start) = (guest.path("file"), || stream::iter([Ok(Bytes::from(noise(1 << 20)))]));
    let failing = start().chain(stream::iter([Err(Error::invalid("the source failed"))]));
    let error = guest.client.write(&path, Upload::from_stream(failing)).await.unwrap_err();
    assert_eq!(error.to_string(), "the source failed");

    let (reached, stalled) = tokio::sync::oneshot::channel();
    let stalling = start().chain(stream::once(async {
        reached.send(()).unwrap();
        std::future::pending().await
    }));
    tokio::select! {
        result = guest.client.write(&path, Upload::from_stream(stalling)) => panic!("{result:?}"),
        _ = soon(stalled) => {}
    }
    eventually(async || guest.client.list(&guest.path("")).await.unwrap().len() == 1).await;
    assert_eq!(guest.read("file").await.unwrap(), b"old");
}

#[tokio::test]
async fn the_wrong_kind_of_file_is_a_typed_error() {
    let guest = Guest::plain().await;
    guest.sh("mkfifo fifo; mkdir folder; touch file; ln -s loop loop").await.ok();
    let kind = |result: Result<()>| result.unwrap_err().kind();
    for name in ["fifo", "folder", "/dev/zero", "file/below"] {
        assert_eq!(kind(soon(guest.read(name)).await.map(drop)), ErrorKind::WrongFileType, "{name}");
    }
    for name in ["fifo", "folder", "file/below"] {
        assert_eq!(kind(soon(guest.write(name, noise(1 << 20))).await), ErrorKind::WrongFileType, "{name}");
    }
    assert_eq!(kind(guest.read("missing").await.map(drop)), ErrorKind::NotFound);
    assert_eq!(kind(guest.write("loop", "").await), ErrorKind::InvalidInput);
    assert_eq!(kind(guest.write(&"x/".repeat(500_000), "").await), ErrorKind::InvalidInput);
    assert_eq!(kind(guest.client.mkdir(&guest.path("file")).await), ErrorKind::Conflict);
    assert_eq!(kind(guest.client.rename(&guest.path("file"), &guest.path("folder")).await), ErrorKind::Conflict);
    assert_eq!(kind(guest.client.access(&guest.path("file"), false).await), ErrorKind::WrongFileType);
    guest.client.access(&guest.path("folder"), true).await.unwrap();
}

#[tokio::test]
async fn a_long_listing_is_whole_and_a_removal_follows_no_link() {
    let guest = Guest::plain().await;
    guest.sh("mkdir many; cd many; seq -f %0200g 3000 | xargs touch; ln -s many ../link").await.ok();
    guest.client.remove(&guest.path("link/")).await.unwrap();
    assert_eq!(guest.client.list(&guest.path("many")).await.unwrap().len(), 3000);
    assert_eq!(guest.client.remove(&guest.path("many/..")).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    for _ in 0..2 {
        guest.client.remove(&guest.path("many")).await.unwrap();
    }
    assert!(guest.client.list(&guest.path("")).await.unwrap().is_empty());
}

#[tokio::test]
async fn archives_agree_with_the_system_s_tar() {
    let guest = Guest::plain().await;
    let long = "n".repeat(150);
    guest.write(&format!("source/{long}/{long}"), noise(700_001)).await.unwrap();
    let rest =
        format!("mkdir empty; ln -s {long}/{long} link; echo x >run; chmod 751 run; ln run twin; chmod 700 empty");
    guest.sh(&format!("cd source; {rest}; find . -exec touch -hd @1500000000 {{}} +")).await.ok();
    let survey = async |folder: &str| {
        let find = r"find . -mindepth 1 -printf '%p %y %m %T@ %l\n' -type f -exec cksum {} \; | sort";
        guest.sh(&format!("cd {folder} && {find}")).await.ok()
    };
    let expected = survey("source").await;

    let packed: Vec<Bytes> = guest.client.pack(&guest.path("source")).await.unwrap().try_collect().await.unwrap();
    guest.write("ours.tar", packed.concat()).await.unwrap();
    guest.sh("mkdir theirs; tar -C theirs -xpf ours.tar").await.ok();
    assert_eq!(survey("theirs").await, expected);

    guest.sh("for format in gnu pax; do tar -C source --format=$format -cf $format.tar .; done").await.ok();
    for name in ["ours", "gnu", "pax"] {
        // The second time, everything is there already.
        for _ in 0..2 {
            unpack(&guest, name, guest.read(&format!("{name}.tar")).await.unwrap()).await.unwrap();
            assert_eq!(survey(name).await, expected, "{name}");
        }
    }
}

/// An archive of `(type, name, link)` entries that a well-behaved writer would refuse to make.
fn archive(entries: &[(tar::EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, link) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
    }
    builder.into_inner().unwrap()
}

#[tokio::test]
async fn an_archive_touches_nothing_outside_its_folder() {
    use tar::EntryType::{Directory, Link, Regular, Symlink};
    let guest = Guest::plain().await;
    guest.write("outside/file", "kept").await.unwrap();
    let facts = |name| fs::metadata(guest.path(name)).map(|it| (it.mode(), it.size(), it.nlink(), it.mtime())).unwrap();
    let before = (facts("outside"), facts("outside/file"));
    let absolute = guest.path("outside/file");
    let cases: [(&[_], bool); 7] = [
        (&[(Regular, "../outside/file", "")], false),
        (&[(Regular, &absolute, "")], false),
        (&[(Symlink, "l", "../outside"), (Regular, "l/file", "")], false),
        (&[(Link, "h", "../outside/file")], false),
        (&[(Symlink, "l", "../outside"), (Link, "h", "l/file")], false),
        (&[(Symlink, "l", "../outside/file"), (Regular, "l", "")], true),
        (&[(Symlink, "l", "../outside"), (Directory, "l", ""), (Regular, "l/file", "")], true),
    ];
    for (index, (entries, accepted)) in cases.into_iter().enumerate() {
        assert_eq!(unpack(&guest, &index.to_string(), archive(entries)).await.is_ok(), accepted, "{entries:?}");
        assert_eq!((facts("outside"), facts("outside/file")), before, "{entries:?}");
    }
}

#[tokio::test]
async fn a_damaged_archive_is_refused() {
    let guest = Guest::plain().await;
    let whole = archive(&[(tar::EntryType::Regular, "a", "")]);
    for damaged in [Vec::new(), whole[..512].to_vec(), whole[..100].to_vec(), noise(1 << 20)] {
        assert_eq!(unpack(&guest, "into", damaged).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    unpack(&guest, "into", whole).await.unwrap();
}
