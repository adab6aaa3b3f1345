//! One finding of a diagnosis.

use serde::Serialize;

/// How a [`Check`] came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckStatus {
    /// It works.
    Passed,
    /// It works with less speed or fewer capabilities than it could.
    Limited,
    /// It does not work.
    Failed,
}

/// One thing that works or does not, as `sandbox doctor` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at.
    pub name: String,
    /// How it came out.
    pub status: CheckStatus,
    /// What was found and, unless it passed, how to mend it.
    pub detail: String,
}

impl Check {
    /// A finding.
    pub fn new(name: impl Into<String>, status: CheckStatus, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status, detail: detail.into() }
    }
}
