//! The one shape of every refusal.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use sandbox_core::{Error, ErrorKind, Problem};
use serde::Serialize;
use serde_json::json;

/// Sent as `{"error": {"kind": …, "message": …, "problems": […]}}`.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    kind: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    problems: Vec<Problem>,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, message: message.into(), problems: Vec::new() }
    }

    pub(crate) fn forbidden(message: &str) -> Self {
        Error::new(ErrorKind::Forbidden, message).into()
    }

    pub(crate) fn not_found(message: &str) -> Self {
        Error::new(ErrorKind::NotFound, message).into()
    }

    pub(crate) fn invalid(field: &str, message: impl Into<String>) -> Self {
        Error::from_problems(vec![Problem::new(message).in_field(field)]).into()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use ErrorKind as Kind;
        let status = match error.kind() {
            Kind::InvalidInput => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::Forbidden | Kind::PermissionDenied => StatusCode::FORBIDDEN,
            Kind::NotFound | Kind::UnknownProfile => StatusCode::NOT_FOUND,
            // The request is sound, and the state of the profile or the installation is what stands in its way.
            Kind::Conflict | Kind::Unsupported | Kind::ProfileNotBuilt | Kind::ImageMissing | Kind::Mismatch => {
                StatusCode::CONFLICT
            }
            Kind::SandboxGone | Kind::Evicted | Kind::OutOfMemory => StatusCode::GONE,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::Busy | Kind::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unavailable | Kind::Unschedulable | Kind::NoSpace => StatusCode::SERVICE_UNAVAILABLE,
            Kind::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Kind::Corrupt | Kind::Other => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_GATEWAY,
        };
        // The chain of sources is for the operator, and the caller gets only our own words.
        if status.is_server_error() {
            tracing::warn!(error = format!("{error:#}"), "a request failed");
        }
        Self { status, kind: error.kind().as_str(), message: error.to_string(), problems: error.problems().to_vec() }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(json!({ "error": self }))).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "5"),
            // The rest of the body is never read, so the connection cannot be used again.
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::REQUEST_TIMEOUT => (header::CONNECTION, "close"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
