//! Puts the routes together.

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{map_request, map_response};
use axum::response::Response;
use axum::routing::get;
use futures::FutureExt;
use sandbox_core::agent::Sessions;
use sandbox_core::catalog::{Catalog, Model};
use sandbox_core::{Result, SandboxSpec};

use crate::access::Gate;
use crate::extract::buffer_body;
use crate::refusal::Refusal;
use crate::relay::SpecSource;
use crate::{Access, Caller, HttpConfig, catalog, page, relay};

const OPENAPI: &str = include_str!("../openapi.json");

/// Builds the router. It serves only the parts that it is given.
///
/// | Given | Serves |
/// |---|---|
/// | [`catalog`](Self::catalog) | `/v1/workspace/sandbox-profiles` and the page at `/admin/` |
/// | [`sessions`](Self::sessions) | `/api/v1/sessions/{id}/sandbox/…` |
/// | always | `/openapi.json` |
#[must_use]
pub struct SandboxRouter {
    gate: Gate,
    config: HttpConfig,
    catalog: Option<Catalog>,
    model: Option<Arc<dyn Model>>,
    sessions: Option<Sessions>,
    spec: Option<SpecSource>,
}

impl SandboxRouter {
    /// A router whose every request for data is put to `access`.
    pub fn new(access: impl Access) -> Self {
        let gate = Gate(Arc::new(access));
        Self { gate, config: HttpConfig::new(), catalog: None, model: None, sessions: None, spec: None }
    }

    /// Replaces the default limits.
    pub fn config(self, config: HttpConfig) -> Self {
        Self { config, ..self }
    }

    /// Serves this catalogue and its admin page.
    pub fn catalog(self, catalog: Catalog) -> Self {
        Self { catalog: Some(catalog), ..self }
    }

    /// Drafts profiles from descriptions with this model, such as a [`ChatModel`](crate::ChatModel).
    pub fn model(self, model: impl Model + 'static) -> Self {
        Self { model: Some(Arc::new(model)), ..self }
    }

    /// Relays the terminals and desktops of these sessions. Tickets and desktop slots are kept in their store.
    pub fn sessions(self, sessions: Sessions) -> Self {
        Self { sessions: Some(sessions), ..self }
    }

    /// Lets a session's owner start and end it: the first ticket makes its sandbox from `spec(caller, session)`.
    ///
    /// Without this the router reaches only the sessions that the service has opened itself.
    pub fn open_sessions_with<F>(self, spec: impl Fn(Caller, String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<SandboxSpec>> + Send + 'static,
    {
        Self { spec: Some(Box::new(move |caller, session| spec(caller, session).boxed())), ..self }
    }

    /// The router, to nest under any prefix or to serve alone. A limit that is out of range is an error.
    pub fn build<S: Clone + Send + Sync + 'static>(self) -> Result<Router<S>> {
        let Self { gate, config, catalog, model, sessions, spec } = self;
        config.check()?;
        let document = async || ([(header::CONTENT_TYPE, "application/json")], OPENAPI);
        let mut router = Router::new().route("/openapi.json", get(document));
        if let Some(catalog) = catalog {
            router = router.merge(catalog::routes(gate.clone(), catalog, model, &config)).merge(page::routes());
        }
        if let Some(sessions) = sessions {
            router = router.merge(relay::routes(gate, sessions, spec, config));
        }
        let wrong_method = "this path does not take that method; the Allow header lists those that it does";
        Ok(router
            .fallback(async || Refusal::not_found("there is no such route; openapi.json lists them"))
            .method_not_allowed_fallback(async move || {
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", wrong_method)
            })
            .layer(map_request(buffer_body))
            .layer(map_response(harden)))
    }
}

async fn harden(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    response
}

impl fmt::Debug for SandboxRouter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SandboxRouter").field("config", &self.config).finish_non_exhaustive()
    }
}
