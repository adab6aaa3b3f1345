//! The Connect protocol's JSON codec, as a server.

use bytes::{BufMut, Bytes};
use serde_json::{Value, json};

use crate::http::{self, Request, Response, header};

/// A Connect error: its code and message.
#[derive(Debug)]
pub(super) struct Failure(pub(super) &'static str, pub(super) String);

impl Failure {
    pub(super) fn invalid(message: impl ToString) -> Self {
        Self("invalid_argument", message.to_string())
    }

    pub(super) fn unary(self) -> Response {
        let status = match self.0 {
            "invalid_argument" => 400,
            "unauthenticated" => 401,
            "not_found" | "unimplemented" => 404,
            "already_exists" => 409,
            _ => 500,
        };
        http::json(status, &json!({"code": self.0, "message": self.1}))
    }

    pub(super) fn envelope(self) -> Bytes {
        envelope(2, &json!({"error": {"code": self.0, "message": self.1}}).to_string())
    }
}

pub(super) fn envelope(flag: u8, payload: &str) -> Bytes {
    let mut frame = Vec::with_capacity(5 + payload.len());
    frame.put_u8(flag);
    frame.put_u32(payload.len() as u32);
    frame.put_slice(payload.as_bytes());
    frame.into()
}

pub(super) fn event(event: &Value) -> Bytes {
    envelope(0, &json!({"event": event}).to_string())
}

/// Leaves out zero, false, empty strings and empty lists, as proto3 does.
pub(super) fn sparse(mut message: Value) -> Value {
    let defaults = [Value::Null, json!(0), json!(false), json!(""), json!([]), json!({})];
    message.as_object_mut().unwrap().retain(|_, value| !defaults.contains(value));
    message
}

async fn body(request: Request) -> Result<Bytes, Failure> {
    axum::body::to_bytes(request.into_body(), usize::MAX).await.map_err(Failure::invalid)
}

pub(super) async fn unary(request: Request, call: impl AsyncFnOnce(Value) -> Result<Value, Failure>) -> Response {
    if !header(request.headers(), "content-type").starts_with("application/json") {
        return http::empty(415);
    }
    let reply = async { call(serde_json::from_slice(&body(request).await?).map_err(Failure::invalid)?).await };
    reply.await.map_or_else(Failure::unary, |reply| http::json(200, &reply))
}

/// The one message of a streaming call's request.
pub(super) async fn enveloped(request: Request) -> Result<Value, Failure> {
    match &body(request).await?[..] {
        [0, a, b, c, d, payload @ ..] if u32::from_be_bytes([*a, *b, *c, *d]) as usize == payload.len() => {
            serde_json::from_slice(payload).map_err(Failure::invalid)
        }
        _ => Err(Failure::invalid("protocol error: incomplete envelope")),
    }
}
