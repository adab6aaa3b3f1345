//! Reads paths, queries and bodies. axum's own extractors would refuse in plain text.

use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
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

/// A body that is a JSON object.
pub(crate) struct Object(pub(crate) Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Object {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let too_large = || Refusal::from(Error::new(ErrorKind::TooLarge, format!("a body may have {MAX_BODY} bytes")));
        let declared = request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok());
        if declared.and_then(|length| length.parse::<u64>().ok()).is_some_and(|length| length > MAX_BODY as u64) {
            return Err(too_large());
        }
        let read = async {
            let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|_| malformed("the body was cut short"))?;
                if body.len() + chunk.len() > MAX_BODY {
                    return Err(too_large());
                }
                body.extend_from_slice(&chunk);
            }
            Ok(body)
        };
        let late =
            |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "deadline_exceeded", "the body did not arrive in time");
        let body = tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late)??;
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body))
            .map(Self)
            .map_err(|error| malformed(format!("the body must be a JSON object: {error}")))
    }
}
