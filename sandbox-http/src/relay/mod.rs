//! Tickets, and the WebSocket handshakes that they pay for.
//!
//! A browser cannot put credentials in a handshake's headers, so it trades them for a ticket first.

mod desktop;
mod link;
mod rfb;
mod terminal;

use std::sync::Arc;

use axum::extract::{FromRef, FromRequestParts, State, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use futures::future::BoxFuture;
use sandbox_core::agent::{Lookup, Sessions, Tickets};
use sandbox_core::{Capability, Error, ErrorKind, Result, SandboxSpec, TerminalSize};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::link::Link;
use crate::access::{Gate, Known};
use crate::config::{MAX_FRAME, TICKET_LIFETIME};
use crate::extract::{Id, query};
use crate::refusal::Refusal;
use crate::{Caller, HttpConfig};

/// The format of a stored ticket. A replica refuses one that it cannot read.
const CLAIMS_VERSION: u32 = 1;

pub(crate) type SpecSource = Box<dyn Fn(Caller, String) -> BoxFuture<'static, Result<SandboxSpec>> + Send + Sync>;

struct Relays {
    gate: Gate,
    sessions: Sessions,
    tickets: Tickets,
    spec: Option<SpecSource>,
    config: HttpConfig,
    room: Arc<Semaphore>,
}

impl FromRef<Arc<Relays>> for Gate {
    fn from_ref(relays: &Arc<Relays>) -> Self {
        relays.gate.clone()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Purpose {
    Terminal,
    Desktop,
}

/// What a ticket stands for.
#[derive(Serialize, Deserialize)]
struct Claims {
    version: u32,
    caller: Caller,
    session: String,
    purpose: Purpose,
}

pub(crate) fn routes<S>(gate: Gate, sessions: Sessions, spec: Option<SpecSource>, config: HttpConfig) -> Router<S> {
    const ROOT: &str = "/api/v1/sessions/{session}/sandbox";
    let mut router = Router::new().route(ROOT, delete(end));
    for (name, purpose) in [("terminal", Purpose::Terminal), ("desktop", Purpose::Desktop)] {
        router = router
            .route(&format!("{ROOT}/{name}-ticket"), post(move |relays, caller, id| issue(relays, caller, id, purpose)))
            .route(&format!("{ROOT}/{name}"), get(move |relays, id, request| connect(relays, id, request, purpose)));
    }
    let (tickets, room) = (Tickets::new(sessions.store()), Arc::new(Semaphore::new(config.max_relays)));
    router.with_state(Arc::new(Relays { gate, sessions, tickets, spec, config, room }))
}

impl Relays {
    async fn require_owner(&self, caller: &Caller, session: &str) -> Result<(), Refusal> {
        let owns = self.gate.0.owns_session(caller, session).await?;
        owns.then_some(()).ok_or_else(|| Refusal::forbidden("this session is not yours"))
    }
}

async fn issue(
    State(relays): State<Arc<Relays>>,
    Known(caller): Known,
    Id(session): Id,
    purpose: Purpose,
) -> Result<Json<Value>, Refusal> {
    relays.require_owner(&caller, &session).await?;
    let sandbox = match (relays.sessions.find(&session).await?, &relays.spec) {
        (Lookup::Live(found), _) => found.sandbox,
        // It is not rebuilt in passing, since whoever opens a terminal expects their files to be there.
        (Lookup::Expired, _) => {
            let message = "the session's sandbox has expired or was removed; start the session again";
            return Err(Refusal::new(StatusCode::GONE, "sandbox_expired", message));
        }
        (Lookup::Unknown, Some(spec)) => {
            relays.sessions.open(&session, spec(caller.clone(), session.clone()).await?).await?.sandbox
        }
        (Lookup::Unknown, None) => return Err(Refusal::not_found("this session has no sandbox yet")),
    };
    let needed = if purpose == Purpose::Terminal { Capability::Terminal } else { Capability::Desktop };
    if !sandbox.capabilities().contains(needed) {
        return Err(needed.refused_by(sandbox.id().backend()).into());
    }
    let claims = json!(Claims { version: CLAIMS_VERSION, caller, session, purpose });
    let ticket = relays.tickets.issue(&claims.to_string(), TICKET_LIFETIME).await?;
    Ok(Json(json!({ "ticket": ticket, "expires_in": TICKET_LIFETIME.as_secs() })))
}

async fn end(State(relays): State<Arc<Relays>>, Known(caller): Known, Id(session): Id) -> Result<StatusCode, Refusal> {
    relays.require_owner(&caller, &session).await?;
    if relays.spec.is_none() {
        return Err(Refusal::forbidden("this service starts and ends its sessions itself"));
    }
    relays.sessions.end(&session).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn connect(
    State(relays): State<Arc<Relays>>,
    Id(session): Id,
    mut request: Parts,
    purpose: Purpose,
) -> Result<Response, Refusal> {
    #[derive(Deserialize)]
    struct Options {
        ticket: Option<String>,
        cols: Option<std::num::NonZeroU16>,
        rows: Option<std::num::NonZeroU16>,
    }
    let refused = || {
        let message = "the ticket is missing, used, expired or for something else; ask for a new one";
        Refusal::new(StatusCode::UNAUTHORIZED, "invalid_ticket", message)
    };
    let Options { ticket, cols, rows } = query(&request)?;
    let ticket = ticket.ok_or_else(refused)?;
    // These two come first, so that a request which could not have succeeded does not use the ticket up.
    let upgrade = WebSocketUpgrade::from_request_parts(&mut request, &()).await.map_err(|rejection| {
        let message = format!("this route is a WebSocket, and an ingress must pass its upgrade on: {rejection}");
        Refusal::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message)
    })?;
    let place = relays.room.clone().try_acquire_owned().map_err(|_| {
        let limit = relays.config.max_relays;
        Error::new(ErrorKind::Busy, format!("{limit} terminals and desktops are open, which is the limit; close one"))
    })?;

    let claims = relays.tickets.redeem(&ticket).await?.and_then(|text| serde_json::from_str::<Claims>(&text).ok());
    let fits =
        |claims: &Claims| (claims.version, &claims.session, claims.purpose) == (CLAIMS_VERSION, &session, purpose);
    let caller = claims.filter(fits).ok_or_else(refused)?.caller;
    // A handshake need not say who sends it. One that does, by a cookie for instance, must agree with the ticket.
    if relays.gate.0.identify(&request).await?.is_some_and(|sender| sender.name() != caller.name()) {
        return Err(refused());
    }
    relays.require_owner(&caller, &session).await?;

    let usual = TerminalSize::default();
    let size =
        TerminalSize { columns: cols.map_or(usual.columns, Into::into), rows: rows.map_or(usual.rows, Into::into) };
    // Older noVNC releases insist on the subprotocol `binary`.
    let upgrade = upgrade.protocols(["binary"]).max_frame_size(MAX_FRAME).max_message_size(MAX_FRAME);
    Ok(upgrade.on_upgrade(move |socket| async move {
        let link = Link::new(relays, caller, session, socket);
        match purpose {
            Purpose::Terminal => terminal::serve(link, size).await,
            Purpose::Desktop => desktop::serve(link).await,
        }
        drop(place);
    }))
}
