//! A peer that breaks the protocol, in either direction.

use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sandbox_core::ErrorKind;
use sandbox_core::backend::Instance;
use sandbox_guest::wire::{self, About, Field, FileOp, MAGIC, Message, Spawn, Stat, VERSION, Winsize};
use sandbox_guest::{Binary, Client, Launch, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::process::{Child, Command};
use tokio_util::io::ReaderStream;

use crate::support::*;

const HELLO: Message = Message::Hello { magic: MAGIC, version: VERSION };

fn frames(channel: u32, messages: &[Message]) -> Vec<u8> {
    let mut bytes = Vec::new();
    messages.iter().for_each(|message| message.encode(channel, &mut bytes));
    bytes
}

fn welcome(version: u32) -> Vec<u8> {
    let mut about = Vec::new();
    About::default().put(&mut about);
    frames(1, &[Message::Welcome { magic: MAGIC, version, about: &about }])
}

/// A false guest that gives one answer to each frame, and then stays silent.
fn impostor(answers: Vec<Vec<u8>>) -> Transport {
    async fn play(mut stream: DuplexStream, answers: Vec<Vec<u8>>) -> std::io::Result<u64> {
        for answer in answers {
            let length = stream.read_u32_le().await? as usize;
            stream.read_exact(&mut vec![0; wire::HEADER - 4 + length]).await?;
            stream.write_all(&answer).await?;
        }
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    }
    let (near, far) = tokio::io::duplex(1 << 20);
    tokio::spawn(play(far, answers));
    let (reader, writer) = tokio::io::split(near);
    Transport::new(reader, writer)
}

#[tokio::test]
async fn a_failed_handshake_says_why() {
    let closed = Transport::new(tokio::io::empty(), tokio::io::sink());
    for (transport, config, kind) in [
        (impostor(vec![welcome(VERSION + 1)]), config(), ErrorKind::Mismatch),
        (impostor(vec![b"sh: guest: not found\n".to_vec()]), config(), ErrorKind::Protocol),
        (impostor(vec![frames(1, &[Message::Done])]), config(), ErrorKind::Protocol),
        (impostor(Vec::new()), config().handshake_timeout(Duration::from_millis(20)), ErrorKind::Unavailable),
        (closed, config(), ErrorKind::Unavailable),
    ] {
        let error = Client::connect(transport, config).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_started()), (kind, false), "{error}");
    }
}

#[tokio::test]
async fn a_malformed_frame_from_the_guest_is_a_typed_error() {
    let flood = vec![Message::Data { stderr: false, bytes: &[0; 64 << 10] }; 200];
    let mut two_lengths = frames(3, &[Message::Data { stderr: false, bytes: b"abc" }]);
    two_lengths[wire::DATA_HEADER - 4] = 2;
    for bad in [
        vec![0xff; 9],
        vec![0, 0, 0, 0, 3, 0, 0, 0, 200],
        vec![1, 0, 0, 0, 3, 0, 0, 0, 50, 0],
        two_lengths,
        frames(3, &flood),
        frames(3, &[Message::Started]),
        frames(3, &[Message::Credit { bytes: 1 }]),
        frames(3, &[Message::Done, Message::Done]),
        frames(2, &[Message::Accepted]),
    ] {
        let answer = [frames(3, &[Message::Started]), bad].concat();
        let client = Client::connect(impostor(vec![welcome(VERSION), answer]), config()).await.unwrap();
        let process = client.spawn(shell("true")).await.unwrap();
        eventually(async || client.is_lost()).await;
        let error = process.events.collect::<Vec<_>>().await.pop().unwrap().unwrap_err();
        assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Protocol, true), "{error}");
    }
}

#[tokio::test]
async fn a_listing_cannot_name_a_path() {
    for name in [&b".."[..], b"a/b", b""] {
        let mut bytes = Vec::new();
        Stat { name, modified: i64::MAX, modified_nanos: u32::MAX, ..Stat::default() }.put(&mut bytes);
        let answer = frames(3, &[Message::Data { stderr: false, bytes: &bytes }, Message::Done]);
        let client = Client::connect(impostor(vec![welcome(VERSION), answer]), config()).await.unwrap();
        assert_eq!(client.list("/").await.unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[tokio::test]
async fn a_silent_guest_is_lost() {
    let config = config().silence_limit(Duration::from_millis(100));
    let client = Client::connect(impostor(vec![welcome(VERSION)]), config).await.unwrap();
    assert_eq!(soon(client.spawn(shell("true"))).await.unwrap_err().kind(), ErrorKind::Lost);
}

#[tokio::test]
async fn frames_may_be_split_at_every_byte() {
    let mut child = piped(Command::new(program()).args(Launch::new().arguments()));
    let bytewise = ReaderStream::new(child.stdout.take().unwrap())
        .flat_map(|chunk| stream::iter(chunk.unwrap()).map(|byte| Ok(Bytes::from(vec![byte]))));
    let ((mut narrow, writer), mut stdin) = (tokio::io::duplex(1), child.stdin.take().unwrap());
    tokio::spawn(async move { tokio::io::copy(&mut narrow, &mut stdin).await });
    let client = Client::connect(Transport::from_stream(bytewise, writer), config()).await.unwrap();
    let ran = finish(client.spawn(shell("echo out; echo err >&2")).await.unwrap()).await;
    assert_eq!((&*ran.stdout, &*ran.stderr), ("out\n", "err\n"));
}

#[tokio::test]
async fn the_guest_refuses_a_malformed_frame_with_its_reason() {
    let command = Spawn { argv: vec![b"sleep", b"300"], directory: b"/", ..Spawn::default() };
    let sleep = frames(3, &[Message::Spawn { command }]);
    let flood = frames(3, &[Message::Data { stderr: false, bytes: &[0; wire::WINDOW + 1] }]);
    let after_hello = |bytes: &[&[u8]]| [&frames(1, &[HELLO])[..], &bytes.concat()].concat();
    for (input, expected) in [
        (b"GET / HTTP/1.1\r\n".to_vec(), "longer than the limit"),
        (frames(1, &[Message::Ping]), "does not begin with a greeting"),
        (frames(1, &[Message::Hello { magic: MAGIC, version: 0 }]), "another version"),
        (after_hello(&[&[0, 0, 0, 0, 3, 0, 0, 0, 200]]), "unknown kind"),
        (after_hello(&[&[4, 0, 0, 0, 3, 0, 0, 0, 16, 255, 255, 255, 255]]), "in the middle of a field"),
        (after_hello(&[&frames(3, &[Message::Started])]), "may not send"),
        (after_hello(&[&sleep, &sleep]), "not free"),
        (after_hello(&[&sleep, &flood]), "beyond a channel's credit"),
    ] {
        let mut child = piped(Command::new(program()).args(Launch::new().arguments()).stderr(Stdio::piped()));
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(&input).await.unwrap();
        let output = soon(child.wait_with_output()).await.unwrap();
        assert_eq!(output.status.code(), Some(1), "{expected}");
        for said in [output.stdout, output.stderr] {
            assert!(String::from_utf8_lossy(&said).contains(expected), "{expected}");
        }
    }
}

/// Detached sandboxes outlive an upgrade. If this fails, change `wire::VERSION`.
#[test]
fn the_encoding_is_that_of_its_version() {
    let command = Spawn { argv: vec![b"a"], directory: b"/", stdin: true, ..Spawn::default() };
    let messages = [HELLO, Message::Spawn { command }, Message::Stop { target: Some(3), grace_millis: 500 }];
    let expected = "08000000 01000000 01 53425847 01000000 \
        15000000 01000000 10 01000000 01000000 61 00 00000000 01000000 2f 01 00 \
        09000000 01000000 14 01 03000000 f4010000";
    assert_eq!(sandbox_core::util::hex(&frames(1, &messages)), expected.replace(' ', ""));
}

#[test]
fn a_guest_from_a_file_must_be_a_linux_executable() {
    let (read, embedded) = (Binary::from_file(program()).unwrap(), Binary::for_host().unwrap());
    assert_eq!((read.architecture(), read.digest()), (embedded.architecture(), embedded.digest()));
    for path in [concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"), "/dev/zero", "/"] {
        assert_eq!(Binary::from_file(path).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert!(Binary::embedded("s390x").is_none() && Binary::remedy("s390x").contains("s390x"));
}

/// Frames that are each valid, in an order that no client would choose.
#[tokio::test]
async fn any_order_of_frames_leaves_the_guest_working_and_clean() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    let path = file.as_os_str().as_encoded_bytes();
    let scripts: [&[u8]; 6] = [b"true", b"cat", b"yes", b"sleep 300 &", b"kill -9 $PPID; cat", b"kill -STOP $PPID"];
    let mut child = piped(Command::new(program()).args(Launch::new().arguments()));
    let (mut stdin, mut stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let (mut input, mut requests) = (vec![frames(1, &[HELLO])], 1);
    for _ in 0..1500 {
        let recent = 1 + 2 * random.u32(requests.max(5) - 5..requests);
        let size = Winsize { rows: random.u16(..), columns: random.u16(..) };
        let (script, stdin, terminal) = (random.choice(scripts), random.bool(), random.bool().then(|| size.clone()));
        let command = Spawn { script, directory: b"/", stdin, terminal, ..Spawn::default() };
        let op = random.choice([FileOp::Read, FileOp::Write, FileOp::Stat, FileOp::List]).unwrap();
        let (is_request, message) = match random.u8(..12) {
            0 => (true, Message::Spawn { command }),
            1 => (true, Message::File { path, op }),
            2 => {
                (true, Message::Stop { target: (random.u8(..8) > 0).then_some(recent), grace_millis: random.u32(..9) })
            }
            3 => (false, Message::Close),
            4 => (false, Message::Signal { number: random.u8(..70) }),
            5 => (false, Message::Resize { size }),
            6 => (false, Message::Credit { bytes: random.u32(..70_000) }),
            7 => (false, Message::Eof),
            // Data after a channel's end is refused, which another test covers.
            _ if input.contains(&frames(recent, &[Message::Eof])) => continue,
            _ => (false, Message::Data { stderr: false, bytes: &[b'\n'; 900] }),
        };
        requests += u32::from(is_request);
        input.push(frames(if is_request { 2 * requests - 1 } else { recent }, &[message]));
    }
    input.extend((1..requests).map(|request| frames(2 * request + 1, &[Message::Close])));
    let last = 2 * requests + 1;
    input.push(frames(last, &[Message::Stop { target: None, grace_millis: 0 }]));

    let send = async {
        for batch in input.chunks(8) {
            stdin.write_all(&batch.concat()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let receive = async {
        loop {
            let length = stdout.read_u32_le().await.unwrap() as usize;
            let mut frame = vec![0; wire::HEADER + length];
            stdout.read_exact(&mut frame[4..]).await.unwrap();
            if wire::decode(&frame).unwrap().0 == last {
                return;
            }
        }
    };
    soon(async { tokio::join!(send, receive) }).await;
    // Only root may count a guest's descriptors; for anyone else both counts are unknown.
    let open = |guest: &Child| std::fs::read_dir(format!("/proc/{}/fd", guest.id().unwrap())).map(Iterator::count).ok();
    let fresh = Guest::plain().await;
    eventually(async || open(&child) == open(&fresh.child)).await;
    drop(stdin);
    assert!(soon(child.wait()).await.unwrap().success());
}
