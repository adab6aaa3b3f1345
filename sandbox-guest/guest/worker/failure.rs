//! Why a job failed.

use std::io;
use std::path::Path;

use crate::sys;
use crate::wire::{Message, Step};

#[derive(Debug)]
pub(crate) struct Failure {
    step: Step,
    errno: i32,
    detail: Vec<u8>,
}

impl Failure {
    pub(crate) fn new(step: Step, errno: i32, detail: &[u8]) -> Self {
        Self { step, errno, detail: detail[..detail.len().min(4096)].to_vec() }
    }

    /// Names the entry of a folder at which the job failed.
    pub(crate) fn at(entry: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::new(Step::File, sys::code(&error), entry.as_os_str().as_encoded_bytes())
    }

    pub(crate) fn message(&self) -> Message<'_> {
        Message::Failed { step: self.step.clone(), errno: self.errno, detail: &self.detail }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Step::File, sys::code(&error), b"")
    }
}
