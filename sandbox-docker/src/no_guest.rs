//! Stands in for the guest's crate until that has a binary to offer.

use std::path::Path;

#[derive(Debug)]
pub(crate) struct Binary(String);

impl Binary {
    pub(crate) fn embedded(_: &str) -> Option<Self> {
        None
    }

    pub(crate) fn from_file(_: &Path) -> sandbox_core::Result<Self> {
        Err(sandbox_core::Error::invalid(Self::remedy("")))
    }

    pub(crate) fn remedy(_: &str) -> String {
        "this build has no guest".into()
    }

    pub(crate) fn architecture(&self) -> &str {
        &self.0
    }

    pub(crate) fn digest(&self) -> &str {
        &self.0
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
