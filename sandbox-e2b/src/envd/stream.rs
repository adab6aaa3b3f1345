//! One process's stream of events.

use futures::Stream;
use reqwest::Response;
use sandbox_core::{Error, ErrorKind, Result, util::excerpt, wrapper::Raw};
use serde_json::Value;

use super::{
    Envd, PORT,
    envelope::{Decoder, Frame, encode},
};
use crate::http::{NoReply, Repeat};

const CONTENT_TYPE: &str = "application/connect+json";

pub(super) struct Events {
    envd: Envd,
    response: Response,
    decoder: Decoder,
    ended: bool,
}

pub(super) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Lost, format!("{cause}, so the command's outcome is unknown; check the sandbox"))
}

pub(super) fn undelivered(failure: NoReply) -> Error {
    match failure.error.kind() {
        _ if failure.sent => lost(&failure.error),
        ErrorKind::Unavailable => {
            let hint = "sandboxes are reached by wildcard DNS for `domain`, or else through `proxy_url`";
            Error::new(ErrorKind::Unavailable, format!("{}: {hint}", failure.error))
        }
        _ => failure.error,
    }
}

impl Events {
    /// Calls Start or Connect, and reads up to the pid.
    pub(super) async fn open(envd: &Envd, method: &str, user: &str, request: &Value) -> Result<(u32, Self)> {
        let config = &envd.cluster.config;
        // An interval of 0 crashes envd. `Connect-Timeout-Ms` is never sent: it would kill one pid and hide the end.
        let request = (envd.rpc(method, user).header("content-type", CONTENT_TYPE))
            .header("keepalive-ping-interval", (config.silence_limit.as_secs() / 3).max(1))
            .body(encode(&request.to_string()));
        let response =
            envd.http.send(request, Repeat::Never, Some(config.request_timeout)).await.map_err(undelivered)?;
        let kind = response.headers().get("content-type").map(|kind| kind.as_bytes()).unwrap_or_default();
        if response.status() != 200 || !kind.starts_with(CONTENT_TYPE.as_bytes()) {
            return Err(envd.refusal(PORT, &envd.http.read(response).await.map_err(undelivered)?).await);
        }
        let mut events = Self { envd: envd.clone(), response, decoder: Decoder::default(), ended: false };
        loop {
            match events.frame().await.map_err(Error::after_start)? {
                Frame::Start(pid) => return Ok((pid, events)),
                Frame::Other => {}
                Frame::Trailer(Some((code, message))) => return Err(events.not_started(&code, &message)),
                _ => return Err(lost("envd did not announce the process")),
            }
        }
    }

    fn not_started(&self, code: &str, message: &str) -> Error {
        let said = excerpt(&self.envd.http.scrub(message));
        let (kind, remedy) = match code {
            "not_found" => (ErrorKind::NotFound, "it has ended, so open a new one"),
            "invalid_argument" if message.contains("too long") => (ErrorKind::TooLarge, "pass less, or use a file"),
            "invalid_argument" | "unauthenticated" => (ErrorKind::InvalidInput, "check `user` and the template"),
            "resource_exhausted" => (ErrorKind::Busy, "stop some commands"),
            _ => return lost(format_args!("envd failed with {said}")),
        };
        Error::new(kind, format!("envd refused the process with {said}; {remedy}"))
    }

    /// Silence is timed only while we wait, so a reader that pauses loses nothing.
    async fn frame(&mut self) -> Result<Frame> {
        let limit = self.envd.cluster.config.silence_limit;
        loop {
            if let Some(frame) = self.decoder.next_frame()? {
                return Ok(frame);
            }
            match tokio::time::timeout(limit, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) => self.decoder.feed(&chunk),
                Ok(_) => return Err(lost("the stream from the sandbox was cut")),
                Err(_) => {
                    return Err(lost(format_args!("the sandbox was silent for {}", humantime::format_duration(limit))));
                }
            }
        }
    }

    async fn next(&mut self) -> Result<Option<Raw>> {
        loop {
            match self.frame().await {
                Ok(Frame::Event(event)) if !self.ended => {
                    self.ended = matches!(event, Raw::End(_));
                    return Ok(Some(event));
                }
                Ok(Frame::Trailer(_)) | Err(_) if self.ended => {
                    // Only a body that was read to its end leaves the connection fit for the next command.
                    let _ = tokio::time::timeout(self.envd.cluster.config.silence_limit, self.response.chunk()).await;
                    return Ok(None);
                }
                Ok(Frame::Trailer(error)) => {
                    let said = excerpt(&self.envd.http.scrub(&error.unwrap_or_default().1));
                    return Err(lost(format_args!("envd ended the stream early with {said}")));
                }
                Ok(_) => {}
                Err(error) => return Err(error.after_start()),
            }
        }
    }

    pub(super) fn into_stream(self) -> impl Stream<Item = Result<Raw>> + Send + 'static {
        futures::stream::try_unfold(self, |mut events| async { Ok(events.next().await?.map(|event| (event, events))) })
    }
}
