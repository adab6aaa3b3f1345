//! Who is calling, and what they may do.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use axum::extract::{FromRef, FromRequestParts};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use sandbox_core::catalog::{Actor, Role};
use sandbox_core::util::sha256_hex;
use sandbox_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::refusal::Refusal;

/// The embedding service's word on who is calling. An error from either method refuses the request.
#[async_trait]
pub trait Access: Send + Sync + 'static {
    /// Who sent this request, or `None` if it proves nobody.
    async fn identify(&self, request: &Parts) -> Result<Option<Caller>>;

    /// Whether the caller may use this session's terminal and desktop now.
    ///
    /// It is asked for a ticket, on connecting, and every minute after that, each time with the caller that got the
    /// ticket. So it should also check that the caller's [`login`](Caller::login) still stands.
    async fn owns_session(&self, caller: &Caller, session: &str) -> Result<bool>;
}

/// Someone whom the service has recognised.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Caller {
    name: String,
    role: Option<Role>,
    login: Option<String>,
}

impl Caller {
    /// A caller with no role in the catalogue. The name goes into the audit log.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), role: None, login: None }
    }

    /// Lets the caller read the catalogue, or also change it. Terminals depend on ownership and not on the role.
    pub fn role(self, role: Role) -> Self {
        Self { role: Some(role), ..self }
    }

    /// Names the login, so that signing out can close its terminals. It is stored with tickets, so give no secret.
    pub fn login(self, id: impl Into<String>) -> Self {
        Self { login: Some(id.into()), ..self }
    }

    /// Who it is.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What was given to [`login`](Self::login).
    pub fn login_id(&self) -> Option<&str> {
        self.login.as_deref()
    }
}

/// Access for one operator with one bearer token, who is a writer and owns every session.
pub struct TokenAccess {
    digest: String,
}

impl TokenAccess {
    /// Admits requests with `Authorization: Bearer <token>`. A token is at least 16 letters, digits or `-._~`.
    pub fn new(token: &str) -> Result<Self> {
        if token.len() < 16 || !token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)) {
            return Err(Error::invalid("an access token must be at least 16 letters, digits, `-`, `.`, `_` or `~`"));
        }
        Ok(Self { digest: sha256_hex(token) })
    }
}

#[async_trait]
impl Access for TokenAccess {
    async fn identify(&self, request: &Parts) -> Result<Option<Caller>> {
        let given = request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        // Digests are compared, so the time taken says nothing of the token.
        let valid = given.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && sha256_hex(token.trim()) == self.digest
        });
        Ok(valid.then(|| Caller::new("operator").role(Role::Writer)))
    }

    async fn owns_session(&self, _: &Caller, _: &str) -> Result<bool> {
        Ok(true)
    }
}

impl fmt::Debug for TokenAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenAccess").finish_non_exhaustive()
    }
}

/// The part of a router's state that the extractors below ask.
#[derive(Clone)]
pub(crate) struct Gate(pub(crate) Arc<dyn Access>);

/// Whether another site's page could have made a browser send this, cookies and all, with no CORS preflight.
fn may_be_forged(request: &Parts) -> bool {
    let value = |name: &str| request.headers.get(name).map(|value| value.as_bytes());
    let is_foreign = match (value("sec-fetch-site"), request.headers.get(header::ORIGIN)) {
        (Some(site), _) => matches!(site, b"cross-site" | b"same-site"),
        // Browsers name the site only to HTTPS and loopback addresses. Over plain HTTP the origin has to tell.
        (None, Some(origin)) => {
            let host = value("host").or(request.uri.authority().map(|authority| authority.as_str().as_bytes()));
            let sender = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            !sender.zip(host).is_some_and(|((_, sender), host)| sender.as_bytes().eq_ignore_ascii_case(host))
        }
        (None, None) => false,
    };
    !request.method.is_safe()
        && is_foreign
        && !value("content-type").is_some_and(|media| media.starts_with(b"application/json"))
        && !value("authorization").is_some_and(|credential| credential.starts_with(b"Bearer "))
}

/// Anyone whom the service recognises.
pub(crate) struct Known(pub(crate) Caller);
/// A reader or a writer of the catalogue.
pub(crate) struct Reader(pub(crate) Actor);
/// A writer of the catalogue.
pub(crate) struct Writer(pub(crate) Actor);

impl<S: Send + Sync> FromRequestParts<S> for Known
where
    Gate: FromRef<S>,
{
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Refusal> {
        if may_be_forged(request) {
            return Err(Refusal::forbidden("a request from another site must have the type application/json"));
        }
        let unknown = || Refusal::new(StatusCode::UNAUTHORIZED, "unauthenticated", "sign in, or send a valid token");
        Gate::from_ref(state).0.identify(request).await?.map(Self).ok_or_else(unknown)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Reader
where
    Gate: FromRef<S>,
{
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let Known(caller) = Known::from_request_parts(request, state).await?;
        let role = caller.role.ok_or_else(|| Refusal::forbidden("you have no role in the catalogue; ask for one"))?;
        Ok(Self(Actor::new(caller.name, role)))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Writer
where
    Gate: FromRef<S>,
{
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let Reader(actor) = Reader::from_request_parts(request, state).await?;
        actor.require_writer()?;
        Ok(Self(actor))
    }
}
