//! What a terminal and a desktop share: the socket, and the reasons for which it closes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use sandbox_core::agent::{Lookup, SessionStore};
use sandbox_core::util::lock;
use sandbox_core::{Error, ErrorKind, Sandbox, Termination};
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Relays;
use crate::Caller;

const PING_EVERY: Duration = Duration::from_secs(20);
/// A client that has not even answered a ping for this long is gone, and must not keep a desktop's slot.
const SILENCE: Duration = Duration::from_secs(90);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a relay ends.
#[derive(Debug)]
pub(super) enum End {
    /// The client closed the socket, or it was cut.
    Left,
    Exited(Termination),
    BadFrame,
    TooLarge,
    Revoked,
    Idle,
    DesktopBusy,
    Expired,
    Rebuilt,
    Failed(Error),
}

impl End {
    /// The close frame's code and reason, and a sentence for a person.
    pub(super) fn describe(&self) -> (u16, &'static str, String) {
        let (code, reason, text) = match self {
            Self::Left => (1000, "CLOSED", "the connection was closed"),
            Self::Exited(termination) => return (1000, "EXITED", format!("the shell {termination}")),
            Self::BadFrame => (1003, "BAD_FRAME", "a frame was not one that this route takes"),
            Self::TooLarge => (1009, "FRAME_TOO_LARGE", "a frame may have 256 KiB; send it in pieces"),
            Self::Revoked => (4403, "ACCESS_REVOKED", "your access to this session has ended, or cannot be confirmed"),
            Self::Idle => (4408, "IDLE", "nothing has happened for too long; connect again"),
            Self::DesktopBusy => (4409, "DESKTOP_BUSY", "this desktop is open elsewhere; close it there"),
            Self::Expired => (4410, "SANDBOX_EXPIRED", "the sandbox has expired or was removed"),
            Self::Rebuilt => (4412, "SANDBOX_REBUILT", "the session has a new sandbox; connect again"),
            Self::Failed(error) => return (1011, "SANDBOX_LOST", error.to_string()),
        };
        (code, reason, text.to_owned())
    }
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One client's socket. Its methods take `&self`, so that input, output and the checks can wait side by side.
pub(super) struct Link {
    relays: Arc<Relays>,
    pub(super) caller: Caller,
    pub(super) session: String,
    outgoing: AsyncMutex<SplitSink<WebSocket, Message>>,
    incoming: AsyncMutex<SplitStream<WebSocket>>,
    active: Mutex<Instant>,
    heard: Mutex<Instant>,
}

impl Link {
    pub(super) fn new(relays: Arc<Relays>, caller: Caller, session: String, socket: WebSocket) -> Self {
        let ((outgoing, incoming), now) = (socket.split(), Instant::now());
        let (outgoing, incoming) = (outgoing.into(), incoming.into());
        Self { relays, caller, session, outgoing, incoming, active: now.into(), heard: now.into() }
    }

    pub(super) fn store(&self) -> Arc<dyn SessionStore> {
        self.relays.sessions.store()
    }

    pub(super) async fn sandbox(&self) -> Result<Sandbox, End> {
        match self.relays.sessions.find(&self.session).await? {
            Lookup::Live(session) => Ok(session.sandbox),
            Lookup::Expired | Lookup::Unknown => Err(End::Expired),
        }
    }

    /// Puts off the idle disconnect.
    pub(super) fn touch(&self) {
        *lock(&self.active) = Instant::now();
    }

    pub(super) async fn send(&self, message: Message) -> Result<(), End> {
        self.outgoing.lock().await.send(message).await.map_err(|_| End::Left)
    }

    /// The next text or binary frame.
    pub(super) async fn receive(&self) -> Result<Message, End> {
        let mut incoming = self.incoming.lock().await;
        loop {
            let message = incoming.next().await;
            *lock(&self.heard) = Instant::now();
            match message {
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                // axum hides the type of its WebSocket library's errors, so only the text tells this one apart.
                Some(Err(error)) if error.to_string().contains("too long") => return Err(End::TooLarge),
                None | Some(Ok(Message::Close(_)) | Err(_)) => return Err(End::Left),
                Some(Ok(message)) => return Ok(message),
            }
        }
    }

    /// Completes when the relay must end for a reason other than its own traffic.
    ///
    /// Each check waits apart, so a client that stops reading or a sandbox that hangs cannot put off a revocation.
    pub(super) async fn watch(&self, sandbox: &Sandbox) -> End {
        tokio::select! {
            () = lapse(&self.active, self.relays.config.idle_disconnect) => End::Idle,
            () = lapse(&self.heard, SILENCE) => End::Left,
            () = self.revoked() => End::Revoked,
            end = self.replaced(sandbox) => end,
            end = self.ping() => end,
        }
    }

    async fn revoked(&self) {
        loop {
            sleep(self.relays.config.recheck).await;
            let owns = timeout(CHECK_TIMEOUT, self.relays.gate.0.owns_session(&self.caller, &self.session)).await;
            if !matches!(owns, Ok(Ok(true))) {
                return;
            }
        }
    }

    /// Keeps the sandbox alive meanwhile. A store or provider that fails to answer once ends nothing.
    async fn replaced(&self, sandbox: &Sandbox) -> End {
        loop {
            sleep(self.relays.config.recheck.min(Duration::from_secs(10))).await;
            if let Ok(Some(bound)) = self.relays.sessions.bound(&self.session).await
                && bound != *sandbox.id()
            {
                return End::Rebuilt;
            }
            if let Some(gone) = sandbox.keep_alive().await.err().filter(|error| error.kind() == ErrorKind::SandboxGone)
            {
                return gone.into();
            }
        }
    }

    async fn ping(&self) -> End {
        loop {
            sleep(PING_EVERY).await;
            if let Err(end) = self.send(Message::Ping(Default::default())).await {
                return end;
            }
        }
    }

    /// A stream that broke may have done so because its sandbox went, which is what the client needs to hear.
    pub(super) async fn explain(&self, sandbox: &Sandbox, end: End) -> End {
        if !matches!(end, End::Failed(_) | End::Exited(Termination::Signalled(_) | Termination::Exited(129..))) {
            return end;
        }
        match timeout(CHECK_TIMEOUT, self.sandbox()).await {
            Ok(Ok(current)) if current.id() != sandbox.id() => End::Rebuilt,
            Ok(Err(End::Expired)) => End::Expired,
            _ => end,
        }
    }

    /// Sends `last`, if any, and the close frame.
    pub(super) async fn close(self, end: &End, last: Option<Message>) {
        let (code, reason, text) = end.describe();
        tracing::debug!(session = self.session, actor = self.caller.name(), reason, "a relay ended: {text}");
        let (mut outgoing, mut incoming) = (self.outgoing.into_inner(), self.incoming.into_inner());
        let farewell = async {
            if matches!(end, End::Left) {
                return outgoing.close().await;
            }
            for message in last.into_iter().chain([Message::Close(Some(CloseFrame { code, reason: reason.into() }))]) {
                outgoing.send(message).await?;
            }
            // Dropping the socket with input unread would reset it, and the client might never see the reason.
            while let Some(Ok(_)) = incoming.next().await {}
            Ok(())
        };
        timeout(CLOSE_TIMEOUT, farewell).await.ok();
    }
}

/// Completes once `since` is `limit` in the past, however often it moves meanwhile.
async fn lapse(since: &Mutex<Instant>, limit: Duration) {
    loop {
        let deadline = *lock(since) + limit;
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline).await;
    }
}
