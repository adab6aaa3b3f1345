//! The HTTP/1.1 serving loop and the small helpers that the three servers share.

use std::collections::HashMap;
use std::io;

use axum::body::Body;
pub(crate) use axum::extract::Request;
pub(crate) use axum::response::Response;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

/// Serves until `stop`. The handler gets the connection's number, and cuts the connection by returning `None`.
pub(crate) async fn serve<H, F>(listener: std::net::TcpListener, stop: CancellationToken, handler: H)
where
    H: Fn(Request, usize) -> F + Clone + Send + 'static,
    F: Future<Output = Option<Response>> + Send + 'static,
{
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    for number in 0.. {
        let Some(accepted) = stop.run_until_cancelled(listener.accept()).await else { return };
        let Ok((stream, _)) = accepted else { continue };
        let _ = stream.set_nodelay(true);
        let handler = handler.clone();
        let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            let response = handler(request.map(Body::new), number);
            async move { response.await.ok_or_else(|| io::Error::other("cut")) }
        });
        let connection = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        tokio::spawn(stop.clone().run_until_cancelled_owned(connection.with_upgrades()));
    }
}

pub(crate) fn empty(status: u16) -> Response {
    Response::builder().status(status).body(Body::empty()).unwrap()
}

pub(crate) fn typed(status: u16, content_type: &str, body: impl Into<Body>) -> Response {
    Response::builder().status(status).header("content-type", content_type).body(body.into()).unwrap()
}

pub(crate) fn text(status: u16, body: impl Into<Body>) -> Response {
    typed(status, "text/plain; charset=utf-8", body)
}

pub(crate) fn json(status: u16, body: &Value) -> Response {
    typed(status, "application/json", body.to_string())
}

/// A header's value, or the empty string.
pub(crate) fn header<'a>(headers: &'a hyper::HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

pub(crate) fn query(uri: &hyper::Uri) -> HashMap<String, String> {
    url::form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()).into_owned().collect()
}

pub(crate) fn percent_decode(text: &str) -> String {
    let escaped = format!("={}", text.replace('&', "%26"));
    url::form_urlencoded::parse(escaped.as_bytes()).map(|(_, value)| value).collect()
}

/// The strings of a JSON array, if it is one.
pub(crate) fn strings(array: &Value) -> Vec<&str> {
    array.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// The entries of a JSON object of strings, if it is one.
pub(crate) fn pairs(object: &Value) -> Vec<(String, String)> {
    let entries = object.as_object().into_iter().flatten();
    entries.map(|(name, value)| (name.clone(), value.as_str().unwrap_or("").to_owned())).collect()
}
