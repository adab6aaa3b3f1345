//! Whatever a guest sends while one request of each kind is open, every request ends without a panic or a hang.
#![no_main]

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sandbox_core::backend::{Instance, Ports, Program, SpawnRequest, Upload};
use sandbox_core::{Network, Result};
use sandbox_guest::wire::{About, Field, MAGIC, Message, VERSION};
use sandbox_guest::{Client, ClientConfig, Transport};
use tokio::io::AsyncWriteExt;

fn greeting() -> Vec<u8> {
    let (mut about, mut frames) = (Vec::new(), Vec::new());
    About::default().put(&mut about);
    Message::Welcome { magic: MAGIC, version: VERSION, about: &about }.encode(1, &mut frames);
    Message::Listening { port: 1 }.encode(3, &mut frames);
    frames
}

/// Reads the input as `channel, kind, length, body` with one-byte numbers, which the fuzzer gets right more often.
fn widen(mut input: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    while let [channel, kind, length, rest @ ..] = input {
        let body;
        (body, input) = rest.split_at(rest.len().min((*length).into()));
        let channel = u32::from(channel % 24);
        if *kind >= 0x80 {
            Message::Data { stderr: kind % 2 == 1, bytes: body }.encode(channel, &mut frames);
        } else {
            frames.extend([&(body.len() as u32).to_le_bytes(), &channel.to_le_bytes(), &[*kind][..], body].concat());
        }
    }
    frames
}

async fn use_everything(client: &Client) {
    let command = async {
        let process = client.spawn(SpawnRequest::new(Program::Shell(String::new()))).await?;
        let _ = tokio::join!(process.control.stop(Duration::ZERO), process.events.count());
        Result::<()>::Ok(())
    };
    let read = async { Result::<usize>::Ok(client.read("/").await?.count().await) };
    let port = async {
        let mut stream = client.open(1).await?;
        stream.write_all(b"request").await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let write = client.write("/", Upload::from_bytes(Bytes::from_static(b"content")));
    let _ = tokio::join!(command, read, port, write, client.list("/"), client.stat("/"), client.keep_alive());
}

async fn run(greeting: Vec<u8>, frames: Vec<u8>, piece: usize) {
    let pieces: Vec<_> = [&greeting[..]].into_iter().chain(frames.chunks(piece)).map(Bytes::copy_from_slice).collect();
    // The pauses let the requests go out before their answers come.
    let incoming = stream::iter(pieces).then(async |bytes| {
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        Ok(bytes)
    });
    // With an empty list the proxy neither resolves nor dials anything.
    let config = ClientConfig::new("fuzzed").network(&Network::Allow(Vec::new()));
    if let Ok(client) = Client::connect(Transport::from_stream(incoming, tokio::io::sink()), config).await {
        use_everything(&client).await;
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [mode, input @ ..] = input else { return };
    let (greeting, frames) = match mode % 4 {
        0 => (input.to_vec(), Vec::new()),
        1 => (greeting(), input.to_vec()),
        _ => (greeting(), widen(input)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(run(greeting, frames, usize::from(*mode) * 2 + 1));
});
