//! Moves the bytes of an admitted connection.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use httparse::Status;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::request::{Body, Forward, MAX_HEAD, MAX_HEADERS, Refusal, finish_head};

const BUFFER: usize = 64 * 1024;
/// A client that has closed its side may be gone for good, so the server gets only this much silence.
const HALF_CLOSED_IDLE: Duration = Duration::from_secs(120);
const MAX_CHUNK_LINE: u64 = 4096;

/// Runs a tunnel, or the one exchange in `forward`.
pub(super) async fn run(
    client: &mut BufReader<impl AsyncRead + AsyncWrite + Unpin>,
    mut server: TcpStream,
    forward: Option<&Forward>,
) -> io::Result<()> {
    let (from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = server.split();
    let mut from_client = BufReader::with_capacity(BUFFER, from_client);
    let mut from_server = BufReader::with_capacity(BUFFER, from_server);
    let (sent, received) = (AtomicBool::new(false), AtomicBool::new(false));

    let mut upward = pin!(async {
        let outcome = match forward {
            None => pump(&mut from_client, &mut to_server, &sent).await,
            Some(forward) => send_request(&mut from_client, &mut to_server, forward).await,
        };
        to_server.shutdown().await.and(outcome)
    });
    let mut downward = pin!(async {
        let outcome = async {
            match forward {
                None => send(&mut to_client, b"HTTP/1.1 200 Connection established\r\n\r\n").await?,
                Some(_) => pass_response_head(&mut from_server, &mut to_client).await?,
            }
            pump(&mut from_server, &mut to_client, &received).await
        };
        let outcome = outcome.await;
        to_client.shutdown().await.and(outcome)
    });
    tokio::select! {
        // A server may answer and close before it has read everything, so a failed upload still waits for the answer.
        _ = &mut upward => while_active(downward, &received).await,
        outcome = &mut downward => {
            outcome?;
            while_active(upward, &sent).await
        }
    }
}

/// Waits for the direction that is still open, for as long as it keeps moving.
async fn while_active(mut rest: impl Future<Output = io::Result<()>> + Unpin, moved: &AtomicBool) -> io::Result<()> {
    loop {
        match timeout(HALF_CLOSED_IDLE, &mut rest).await {
            Ok(outcome) => return outcome,
            Err(_) if moved.swap(false, Ordering::Relaxed) => {}
            Err(elapsed) => return Err(elapsed.into()),
        }
    }
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

async fn pump(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    moved: &AtomicBool,
) -> io::Result<()> {
    loop {
        let chunk = from.fill_buf().await?;
        let length = chunk.len();
        if length == 0 {
            return Ok(());
        }
        send(to, chunk).await?;
        from.consume(length);
        moved.store(true, Ordering::Relaxed);
    }
}

/// Sends exactly one request, then waits for the client to close. A pipelined one must not reach this server.
async fn send_request(
    client: &mut (impl AsyncBufRead + Unpin),
    server: &mut (impl AsyncWrite + Unpin),
    forward: &Forward,
) -> io::Result<()> {
    server.write_all(&forward.head).await?;
    match forward.body {
        Body::Length(length) => copy_exactly(client, server, length).await?,
        Body::Chunked => copy_chunks(client, server).await?,
    }
    tokio::io::copy_buf(client, &mut tokio::io::sink()).await.map(drop)
}

async fn copy_exactly(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    length: u64,
) -> io::Result<()> {
    let copied = tokio::io::copy_buf(&mut from.take(length), to).await?;
    if copied == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Writes the framing anew, without extensions and trailers, so that the server cannot read it another way.
async fn copy_chunks(from: &mut (impl AsyncBufRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed chunk");
    let mut line = Vec::new();
    loop {
        line.clear();
        (&mut *from).take(MAX_CHUNK_LINE).read_until(b'\n', &mut line).await?;
        let Ok(Status::Complete((_, size))) = httparse::parse_chunk_size(&line) else { return Err(malformed()) };
        to.write_all(format!("{size:x}\r\n").as_bytes()).await?;
        if size == 0 {
            return to.write_all(b"\r\n").await;
        }
        copy_exactly(from, to, size).await?;
        if from.read_u16().await?.to_be_bytes() != *b"\r\n" {
            return Err(malformed());
        }
        to.write_all(b"\r\n").await?;
    }
}

/// Passes interim responses on, then the final head with `Connection: close`, whatever the server said.
async fn pass_response_head(
    server: &mut (impl AsyncBufRead + Unpin),
    client: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut head = Vec::new();
    loop {
        let room = (MAX_HEAD - head.len()) as u64;
        let read = (&mut *server).take(room).read_until(b'\n', &mut head).await.unwrap_or(0);
        if read > 0 && !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            continue;
        }
        let Some((status, rewritten)) = rewrite_response(&head) else {
            let refusal = Refusal::new(502, "the server's answer is missing, too large or not HTTP/1");
            send(client, refusal.to_response().as_bytes()).await?;
            return Err(io::Error::new(io::ErrorKind::InvalidData, refusal.reason));
        };
        if status >= 200 {
            return send(client, &rewritten).await;
        }
        send(client, &head).await?;
        head.clear();
    }
}

fn rewrite_response(head: &[u8]) -> Option<(u16, Vec<u8>)> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(head).ok().filter(Status::is_complete)?;
    let status = response.code?;
    let mut rewritten = format!("HTTP/1.{} {status} {}\r\n", response.version?, response.reason?).into_bytes();
    finish_head(&mut rewritten, response.headers.iter());
    Some((status, rewritten))
}
