//! The stream of JSON lines with which the daemon answers a build, pull or push. Failures come inside it.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bollard::errors::Error as ApiError;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use sandbox_core::backend::Progress;
use sandbox_core::{Error, ErrorKind, Result};
use serde_json::Value;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::lines::{Lines, printable};
use super::trace::Trace;
use crate::daemon::Daemon;
use crate::error::failed;

const LONGEST_MESSAGE: usize = 16 << 20;
const LONGEST_ERROR: usize = 2000;

/// What the daemon reported by the end. A tag can be moved by anyone meanwhile, so results are taken from here.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// Of the last stage that was built.
    pub image_id: Option<String>,
    /// Of the manifest that was pulled or pushed.
    pub digest: Option<String>,
}

/// Sends a request and follows its answer to the end. Dropping the future hangs up, which cancels the work.
pub(super) async fn follow(
    daemon: &Daemon,
    action: &str,
    request: hyper::http::Result<Request<Full<Bytes>>>,
    progress: Progress<'_>,
) -> Result<Outcome> {
    let request = request.map_err(|error| failed(action, error.into()))?;
    let response = daemon.send(request).await.map_err(|error| match error {
        ApiError::DockerResponseServerError { status_code: 400 | 404 | 500, message } => refused(action, &message),
        other => failed(action, other),
    })?;
    let body = StreamReader::new(response.into_body().into_data_stream().map_err(std::io::Error::other));
    let mut messages = FramedRead::new(body, LinesCodec::new_with_max_length(LONGEST_MESSAGE));
    let mut reader = Reader::default();
    while let Some(line) = messages.next().await {
        let broken = |kind, why: String| Error::new(kind, format!("Docker: cannot {action}: {why}; check the daemon"));
        let line = line.map_err(|error| broken(ErrorKind::Unavailable, format!("its answer broke off ({error})")))?;
        for message in serde_json::Deserializer::from_str(&line).into_iter::<Value>() {
            let message = message.map_err(|_| broken(ErrorKind::Protocol, "its answer is not JSON".into()))?;
            if let Some(error) = message["errorDetail"]["message"].as_str().or(message["error"].as_str()) {
                reader.finish(progress);
                return Err(refused(action, error));
            }
            reader.read(&message, progress);
        }
    }
    Ok(reader.finish(progress))
}

fn refused(action: &str, message: &str) -> Error {
    let message = printable(&message[..message.floor_char_boundary(LONGEST_ERROR)].trim().replace('\n', " "));
    // The message of a failed step quotes its command, which can have any words in it.
    let is_step = ["returned a non-zero code", "exit code"].iter().any(|words| message.contains(words));
    let says = |words: &[&str]| !is_step && words.iter().any(|words| message.to_ascii_lowercase().contains(words));
    let (kind, remedy) = if says(&["no basic auth credentials", "unauthorized", "authentication required"]) {
        (ErrorKind::Forbidden, "; log in to the registry with `docker login`")
    } else if says(&["no space left on device"]) {
        (ErrorKind::NoSpace, "; free some of the daemon's disk")
    } else if says(&["failed to read downloaded context"]) {
        // See moby/moby#47717.
        (ErrorKind::Unsupported, "; with the containerd image store, a text for BuildKit needs Docker 27.5 or later")
    } else if says(&["manifest unknown", "repository does not exist"]) {
        (ErrorKind::ImageMissing, "; check the image's name and tag")
    } else if says(&["denied: requested access"]) || message.starts_with("denied: ") {
        (ErrorKind::Forbidden, "; check the repository's name, and that your `docker login` may use it")
    } else if says(&["toomanyrequests"]) {
        (ErrorKind::Busy, "; wait, or log in to the registry with `docker login`")
    } else if says(&["dial tcp", "tls handshake timeout", "client.timeout exceeded"]) {
        (ErrorKind::Unavailable, "; check the registry's address, and the daemon's network and proxy")
    } else {
        (ErrorKind::BuildFailed, "")
    };
    Error::new(kind, format!("Docker: cannot {action}: {message}{remedy}"))
}

#[derive(Default)]
struct Reader {
    outcome: Outcome,
    output: Lines,
    trace: Trace,
    /// A layer's status is repeated for each few kilobytes, and is passed on once.
    statuses: HashSet<String>,
}

impl Reader {
    fn read(&mut self, message: &Value, progress: Progress<'_>) {
        let aux = &message["aux"];
        if let Some(text) = message["stream"].as_str() {
            self.output.push(text.as_bytes(), progress);
        }
        if let Some(status) = aux.as_str().and_then(|encoded| STANDARD.decode(encoded).ok()) {
            self.trace.read(&status, progress);
        }
        if let Some(id) = aux["ID"].as_str() {
            self.outcome.image_id = Some(id.to_owned());
        }
        if let Some(status) = message["status"].as_str() {
            // A pull ends with `Digest: sha256:…`, and a push with `TAG: digest: sha256:… size: N`.
            let digest = status.strip_prefix("Digest: ").or_else(|| Some(status.split_once(": digest: ")?.1));
            if let Some(digest) = digest.and_then(|rest| rest.split(' ').next()) {
                self.outcome.digest = Some(digest.to_owned());
            }
            let line = printable(&message["id"].as_str().map_or(status.to_owned(), |id| format!("{id}: {status}")));
            if self.statuses.insert(line.clone()) {
                progress(&line);
            }
        }
    }

    fn finish(mut self, progress: Progress<'_>) -> Outcome {
        self.output.flush(progress);
        self.trace.flush(progress);
        self.outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_step_is_not_sorted_by_the_words_of_its_command() {
        let step = "The command '/bin/sh -c echo unauthorized; false' returned a non-zero code: 1";
        assert_eq!(refused("build", step).kind(), ErrorKind::BuildFailed);
        assert_eq!(refused("pull", "unauthorized: authentication required").kind(), ErrorKind::Forbidden);
    }

    #[test]
    fn a_daemon_that_loses_the_context_is_not_taken_for_a_registry_that_is_down() {
        let message = "failed to read downloaded context: failed to load cache key: Get \"http://build-context-a\": \
                       dial tcp: lookup build-context-a: no such host";
        let error = refused("build the image", message);
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("27.5"), "{error}");
    }

    #[test]
    fn a_registrys_failures_say_whether_to_try_again() {
        for (message, kind) in [
            ("denied: requested access to the resource is denied", ErrorKind::Forbidden),
            ("pull access denied for a, repository does not exist: denied: requested access", ErrorKind::ImageMissing),
            ("toomanyrequests: slow down", ErrorKind::Busy),
            ("Get \"https://registry.example/v2/\": dial tcp: connection refused", ErrorKind::Unavailable),
            ("open /a: permission denied: unknown", ErrorKind::BuildFailed),
        ] {
            assert_eq!(refused("pull", message).kind(), kind, "{message}");
        }
    }
}
