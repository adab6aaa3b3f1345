//! The daemon's failures as this library's errors.

use std::fmt::Display;

use bollard::errors::Error as ApiError;
use sandbox_core::{Error, ErrorKind, SandboxId};

/// The most of a daemon's message that is passed on, in bytes.
const LONGEST_MESSAGE: usize = 1000;

/// The failure of a request. `action` reads like "create the container".
pub(crate) fn failed(action: &str, error: ApiError) -> Error {
    let (kind, cause) = match &error {
        ApiError::DockerResponseServerError { status_code, message } => refusal(*status_code, message),
        ApiError::RequestTimeoutError => {
            (ErrorKind::Unavailable, "the daemon did not answer in time; check it, or raise `request_timeout`".into())
        }
        ApiError::IOError { err } => (ErrorKind::Unavailable, err.to_string()),
        ApiError::HyperResponseError { err } => (ErrorKind::Unavailable, format!("{err}; check that the daemon is up")),
        ApiError::JsonDataError { .. } | ApiError::JsonSerdeError { .. } => {
            (ErrorKind::Protocol, format!("the answer is not the Engine API's ({error}); check the daemon's address"))
        }
        ApiError::DockerStreamError { error } => refusal(500, error),
        other => (ErrorKind::Other, other.to_string()),
    };
    Error::new(kind, format!("Docker: cannot {action}: {cause}"))
}

fn refusal(status: u16, message: &str) -> (ErrorKind, String) {
    let message = message.trim();
    let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].replace(char::is_control, " ");
    let says = |words: &str| message.to_ascii_lowercase().contains(words);
    let (kind, remedy) = match status {
        _ if says("no space left on device") || says("disk quota exceeded") => {
            (ErrorKind::NoSpace, "; free some of the daemon's disk (`docker system df` shows what uses it)")
        }
        _ if says("no such image") || says("image not known") => {
            (ErrorKind::ImageMissing, "; build or pull it first, since running never pulls")
        }
        _ if says("bind source path does not exist") || says("mounts denied") => (
            ErrorKind::NotFound,
            "; the daemon cannot see that path: share it with the daemon's virtual machine, or set `daemon_paths`",
        ),
        _ if says("resource temporarily unavailable") => {
            (ErrorKind::Busy, "; the daemon's machine is out of processes")
        }
        400 => (ErrorKind::InvalidInput, ""),
        401 | 403 => (ErrorKind::Forbidden, "; the daemon, or a proxy in front of it, must allow this request"),
        404 => (ErrorKind::NotFound, ""),
        409 => (ErrorKind::Conflict, ""),
        502..=504 => (ErrorKind::Unavailable, "; check that the daemon is up"),
        _ => (ErrorKind::Other, ""),
    };
    (kind, format!("{message}{remedy}"))
}

/// The HTTP status with which the daemon refused a request.
pub(crate) fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

pub(crate) fn is_missing(error: &ApiError) -> bool {
    status(error) == Some(404)
}

pub(crate) fn invalid(what: &str, reason: impl Display) -> Error {
    Error::invalid(format!("{what}: {reason}"))
}

pub(crate) fn unreachable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// The refusal of something that the installation has to switch on.
pub(crate) fn needs_consent(what: impl Display, setting: &str) -> Error {
    Error::new(
        ErrorKind::Forbidden,
        format!("{what}; the installation can allow it with the Docker setting `{setting}`"),
    )
}

pub(crate) fn gone(id: &SandboxId) -> Error {
    Error::new(ErrorKind::SandboxGone, format!("the sandbox {id} was destroyed or has expired; create another"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_sorted_by_what_to_do_next() {
        for (status, message, kind) in [
            (500, "mkdir /var/lib/docker/volumes/a: no space left on device", ErrorKind::NoSpace),
            (404, "No such image: sha256:00", ErrorKind::ImageMissing),
            (400, "invalid mount config for type \"bind\": bind source path does not exist: /a", ErrorKind::NotFound),
            (502, "Mounts denied: \nThe path /a is not shared from the host", ErrorKind::NotFound),
            (403, "<html>Request forbidden by administrative rules.</html>", ErrorKind::Forbidden),
            (503, "", ErrorKind::Unavailable),
        ] {
            assert_eq!(refusal(status, message).0, kind, "{message}");
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert!(refusal(500, &"€".repeat(9000)).1.len() <= LONGEST_MESSAGE);
    }
}
