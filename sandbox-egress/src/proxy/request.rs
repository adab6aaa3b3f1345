//! Reads a client's request head and rewrites it for the server. Nothing here does I/O.

use std::net::Ipv6Addr;

use httparse::{Header, Status};

use crate::address::literal;

/// The most bytes in a request's or a response's head.
pub(super) const MAX_HEAD: usize = 32 * 1024;
pub(super) const MAX_HEADERS: usize = 128;

/// Headers that speak of one hop. `Transfer-Encoding` is not among them, because bodies pass through as they are.
const HOP_HEADERS: &[&str] =
    &["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// An answer of the proxy's own.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub reason: String,
}

impl Refusal {
    pub(super) fn new(status: u16, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub(super) fn to_response(&self) -> String {
        let (phrase, extra) = match self.status {
            400 => ("Bad Request", ""),
            403 => ("Forbidden by the sandbox's allow-list", ""),
            407 => ("Proxy Authentication Required", "Proxy-Authenticate: Basic realm=\"sandbox\"\r\n"),
            408 => ("Request Timeout", ""),
            431 => ("Request Header Fields Too Large", ""),
            503 => ("Service Unavailable", "Retry-After: 1\r\n"),
            504 => ("Gateway Timeout", ""),
            _ => ("Bad Gateway", ""),
        };
        // Clients discard the body of a failed CONNECT, so the reason is in a header too.
        let reason = self.reason.replace(|c: char| c != ' ' && !c.is_ascii_graphic(), "?");
        let body = format!("sandbox proxy: {reason}\n");
        format!(
            "HTTP/1.1 {} {phrase}\r\n{extra}X-Sandbox-Reason: {reason}\r\nContent-Type: text/plain\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            self.status,
            body.len(),
        )
    }
}

/// What a client asks for.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// A lower-case name with no final dot, or an address in its standard form and without brackets.
    pub host: String,
    pub port: u16,
    /// The value of `Proxy-Authorization: Basic`.
    pub credential: Option<Vec<u8>>,
    /// What to send to the server, or `None` for a tunnel.
    pub forward: Option<Forward>,
    /// How many bytes of the input the head took.
    pub length: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Forward {
    pub head: Vec<u8>,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
}

impl Request {
    /// The destination as a rule would name it.
    pub(super) fn destination(&self) -> String {
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        if matches!(self.port, 80 | 443) { host } else { format!("{host}:{}", self.port) }
    }
}

/// Parses the start of a client's connection; `None` means that the head is not complete yet.
#[doc(hidden)]
pub fn parse_request(input: &[u8]) -> Result<Option<Request>, Refusal> {
    let too_large = || Refusal::new(431, format!("a request may have {MAX_HEADERS} headers in {MAX_HEAD} bytes"));
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    let length = match parsed.parse(&input[..input.len().min(MAX_HEAD)]) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if input.len() < MAX_HEAD => return Ok(None),
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
        Err(error) => return Err(bad(&format!("this is an HTTP proxy, and the request is not HTTP/1: {error}"))),
    };
    let (method, target) = (parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default());
    let credential = values(parsed.headers, "proxy-authorization").next().and_then(|value| {
        let (scheme, rest) = value.split_at_checked(6)?;
        scheme.eq_ignore_ascii_case(b"basic ").then(|| rest.trim_ascii().to_vec())
    });
    if method == "CONNECT" {
        let (host, port) = parse_authority(target)?;
        let port = port.ok_or_else(|| bad("CONNECT needs a host and a port"))?;
        return Ok(Some(Request { host, port, credential, forward: None, length }));
    }

    let rest = match target.split_at_checked(7) {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http://") => rest,
        _ => return Err(bad("send an absolute http:// URL, or use CONNECT for any other protocol")),
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (host, port) = parse_authority(authority)?;
    let body = parse_body(parsed.headers)?;
    let slash = if path.starts_with('/') { "" } else { "/" };
    let minor = parsed.version.unwrap_or(1);
    // `Host` is the URL's: the client's own could select another site on a shared server.
    let mut head = format!("{method} {slash}{path} HTTP/1.{minor}\r\nHost: {authority}\r\n").into_bytes();
    finish_head(&mut head, parsed.headers.iter().filter(|header| !header.name.eq_ignore_ascii_case("host")));
    Ok(Some(Request { host, port: port.unwrap_or(80), credential, forward: Some(Forward { head, body }), length }))
}

/// Appends the end-to-end headers and closes the head.
///
/// A connection carries one request, because the next could be for another host and must be judged afresh.
pub(super) fn finish_head<'a>(head: &mut Vec<u8>, headers: impl Iterator<Item = &'a Header<'a>>) {
    for header in headers.filter(|header| !HOP_HEADERS.iter().any(|hop| header.name.eq_ignore_ascii_case(hop))) {
        head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].into_iter().flatten());
    }
    head.extend(b"Connection: close\r\n\r\n");
}

fn bad(reason: &str) -> Refusal {
    Refusal::new(400, reason)
}

fn values<'a>(headers: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

/// Unlike `str::parse`, takes no sign.
fn digits<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

fn parse_authority(authority: &str) -> Result<(String, Option<u16>), Refusal> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => {
            let port = digits(port.as_bytes()).filter(|&port| port != 0);
            (host, Some(port.ok_or_else(|| bad("the port must be a number from 1 to 65535"))?))
        }
        _ => (authority, None),
    };
    let invalid = || bad("the host must be an ASCII name or an address");
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return Ok((address.parse::<Ipv6Addr>().map_err(|_| invalid())?.to_string(), port));
    }
    let name = host.strip_suffix('.').unwrap_or(host);
    let valid = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.len() > 253 || !name.split('.').all(valid) {
        return Err(invalid());
    }
    Ok((literal(name).map_or_else(|| name.to_ascii_lowercase(), |address| address.to_string()), port))
}

/// Refuses every framing that the server might read otherwise than we do, as that is how requests are smuggled.
fn parse_body(headers: &[Header<'_>]) -> Result<Body, Refusal> {
    let lengths: Vec<_> = values(headers, "content-length").collect();
    let codings: Vec<_> = values(headers, "transfer-encoding").collect();
    match (lengths.as_slice(), codings.as_slice()) {
        ([], []) => Some(Body::Length(0)),
        ([length], []) => digits(length).map(Body::Length),
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") => Some(Body::Chunked),
        _ => None,
    }
    .ok_or_else(|| bad("a body needs either one Content-Length or Transfer-Encoding: chunked"))
}
