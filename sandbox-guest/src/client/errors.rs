//! The guest's failures as typed errors.

use sandbox_core::util::excerpt;
use sandbox_core::{Error, ErrorKind};

use crate::wire::{Malformed, Step};

pub(super) fn malformed(Malformed(reason): Malformed) -> Error {
    let message = format!("the guest sent something malformed ({reason}); destroy the sandbox and make another");
    Error::new(ErrorKind::Protocol, message)
}

/// The numbers are Linux's whatever the caller runs on, so `std` cannot be asked.
pub(super) fn describe(errno: i32) -> (ErrorKind, String) {
    use ErrorKind::*;
    let (kind, text) = match errno {
        1 | 13 => (PermissionDenied, "permission denied"),
        2 => (NotFound, "it does not exist"),
        5 => (Other, "the disk reported an error"),
        7 => (TooLarge, "the arguments and variables are too long; pass the data in a file"),
        8 => (NotExecutable, "it is not a program for this machine, nor a script that begins with `#!`"),
        11 => (Busy, "it changed meanwhile; try again"),
        12 => (Busy, "the sandbox has no free memory"),
        16 => (Conflict, "it is a mount point"),
        17 => (Conflict, "something is there already"),
        20 => (WrongFileType, "it, or a part of its path, is not a folder"),
        21 => (WrongFileType, "it is a folder"),
        22 => (InvalidInput, "it is not a valid target for this operation"),
        23 | 24 => (Busy, "too many files are open"),
        26 => (Conflict, "it is being written or executed"),
        27 => (TooLarge, "the file would be too large"),
        28 | 122 => (NoSpace, "no space is left; remove files, or raise the size limit"),
        30 => (PermissionDenied, "the file system is read-only; write under the workspace or the scratch folder"),
        36 => (InvalidInput, "the name is too long"),
        39 => (Conflict, "the folder is not empty"),
        40 => (InvalidInput, "there are too many levels of links"),
        111 => (PortClosed, "nothing listens there; start the server, and wait until it is ready"),
        _ => return (Other, format!("Linux error {errno}")),
    };
    (kind, text.to_owned())
}

/// `action` reads like "read `/a`".
pub(super) fn failed(action: &str, step: &Step, errno: i32, detail: &str) -> Error {
    let (kind, cause) = match step {
        Step::Resources if errno == 11 || errno == 28 => (
            ErrorKind::Busy,
            "the sandbox has no free process or terminal; stop some, or raise its pids limit".to_owned(),
        ),
        Step::Resources => {
            (ErrorKind::Busy, format!("no process, pipe or terminal could be had: {}", describe(errno).1))
        }
        Step::NotRegular => (ErrorKind::WrongFileType, "it is a folder, FIFO, socket or device".to_owned()),
        Step::Archive => (ErrorKind::InvalidInput, format!("the tar archive is unusable: {}", excerpt(detail))),
        Step::Interrupted => (ErrorKind::Lost, "the guest's helper was killed, so the outcome is unknown".to_owned()),
        _ if detail.is_empty() => describe(errno),
        _ => {
            let (kind, cause) = describe(errno);
            (kind, format!("at {}, {cause}", excerpt(detail)))
        }
    };
    Error::new(kind, format!("cannot {action}: {cause}"))
}
