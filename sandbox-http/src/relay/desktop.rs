//! Carries RFB between a viewer such as noVNC and a session's desktop. The backend holds every credential.

use std::convert::Infallible;
use std::time::Duration;

use axum::extract::ws::Message;
use bytes::BytesMut;
use sandbox_core::agent::Slot;
use sandbox_core::util::sha256_hex;
use sandbox_core::{Error, ErrorKind, PortStream, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::link::{End, Link};
use super::rfb::InputDetector;

/// How long a replica that has died keeps others from the desktop.
const SLOT_LIFETIME: Duration = Duration::from_secs(30);

pub(super) async fn serve(link: Link) {
    let Err(end) = hold(&link).await;
    link.close(&end, None).await;
}

async fn hold(link: &Link) -> Result<Infallible, End> {
    let sandbox = link.sandbox().await?;
    let slot = acquire(link).await?;
    let end = tokio::select! {
        Err(end) = relay(link, &sandbox) => end,
        end = link.watch(&sandbox) => end,
        () = slot.lost() => End::DesktopBusy,
    };
    // The slot is free before the client hears of the end, so that it can connect again at once.
    if let Err(error) = slot.release().await {
        tracing::debug!(%error, "a desktop's slot is left to expire");
    }
    Err(link.explain(&sandbox, end).await)
}

/// Tries for a moment, because a page that is reloaded can be back before its old connection has been seen to close.
async fn acquire(link: &Link) -> Result<Slot, End> {
    let name = format!("desktop:{}", sha256_hex(&link.session));
    for _ in 0..5 {
        if let Some(slot) = Slot::acquire(link.store(), &name, SLOT_LIFETIME).await? {
            return Ok(slot);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Err(End::DesktopBusy)
}

async fn relay(link: &Link, sandbox: &Sandbox) -> Result<Infallible, End> {
    let (screen, input) = tokio::io::split(sandbox.open_desktop().await?);
    tokio::select! {
        ended = pass_screen(link, screen) => ended,
        ended = pass_input(link, input) => ended,
    }
}

fn broken(error: std::io::Error) -> Error {
    Error::io("the connection to the desktop broke", error)
}

async fn pass_screen(link: &Link, mut screen: ReadHalf<PortStream>) -> Result<Infallible, End> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(64 << 10);
        if screen.read_buf(&mut buffer).await.map_err(broken)? == 0 {
            return Err(Error::new(ErrorKind::Lost, "the desktop closed the connection").into());
        }
        link.send(Message::Binary(buffer.split().freeze())).await?;
    }
}

async fn pass_input(link: &Link, mut input: WriteHalf<PortStream>) -> Result<Infallible, End> {
    let mut detector = InputDetector::default();
    loop {
        let Message::Binary(frame) = link.receive().await? else { return Err(End::BadFrame) };
        if detector.feed(&frame) {
            link.touch();
        }
        input.write_all(&frame).await.map_err(broken)?;
        input.flush().await.map_err(broken)?;
    }
}
