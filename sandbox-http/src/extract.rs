//! Reads paths, queries and bodies. axum's own extractors would refuse in plain text.

use axum::body::{HttpBody, to_bytes};
use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures::StreamExt;
use sandbox_core::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::config::{BODY_TIMEOUT, MAX_BODY};
use crate::refusal::Refusal;

fn malformed(message: impl Into<String>) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, "malformed", message)
}

/// The path's last parameter. An embedder's prefix may have others before it.
pub(crate) struct Id(pub(crate) String);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let parameters = RawPathParams::from_request_parts(parts, state).await.ok();
        let id = parameters.as_ref().and_then(|parameters| parameters.iter().last()).map(|(_, id)| id.to_owned());
        id.map(Self).ok_or_else(|| malformed("the id in the path is not UTF-8"))
    }
}

pub(crate) fn query<T: DeserializeOwned>(parts: &Parts) -> Result<T, Refusal> {
    Query::try_from_uri(&parts.uri).map(|Query(value)| value).map_err(|error| malformed(error.body_text()))
}

/// Reads every body, within the limits, before its route is run.
///
/// A refusal that left a body unread would make the server drop the connection, and the client might see only that.
pub(crate) async fn buffer_body(request: Request) -> Result<Request, Refusal> {
    let too_large = || Refusal::from(Error::new(ErrorKind::TooLarge, format!("a body may have {MAX_BODY} bytes")));
    let (parts, body) = request.into_parts();
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    let read = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| malformed("the body was cut short"))?;
            if bytes.len() + chunk.len() > MAX_BODY {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "deadline_exceeded", "the body did not arrive in time");
    let bytes = tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late)??;
    Ok(Request::from_parts(parts, bytes.into()))
}

/// A body that is a JSON object.
pub(crate) struct Object(pub(crate) Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Object {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let body = to_bytes(request.into_body(), MAX_BODY).await.map_err(|error| malformed(error.to_string()))?;
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body))
            .map(Self)
            .map_err(|error| malformed(format!("the body must be a JSON object: {error}")))
    }
}
