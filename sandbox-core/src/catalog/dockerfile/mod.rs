//! Dockerfiles that passed the policy for operators' recipes.

mod heredoc;
mod reader;
mod rules;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Read;

use crate::{Error, Problem, Result};

/// The field that a Dockerfile's problems are reported against.
pub(super) const FIELD: &str = "dockerfile_override";

/// The text of a Dockerfile that needs no build context and asks nothing of the host.
///
/// The text is read as BuildKit reads it: continuations, comments, heredocs and quoted flags included. It is kept
/// and built byte for byte.
///
/// ```
/// use sandbox_core::catalog::Dockerfile;
///
/// assert!(Dockerfile::parse("FROM debian:12\nRUN apt-get update\n").is_ok());
///
/// let error = Dockerfile::parse("FROM debian:12\nADD a /a\nCOPY b /b\n").unwrap_err();
/// assert_eq!(error.problems().iter().map(|problem| problem.line).collect::<Vec<_>>(), [Some(2), Some(3)]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dockerfile {
    text: String,
    needs: Vec<BuilderNeed>,
    images: Vec<String>,
}

/// Something in a Dockerfile that not every builder understands, or that older ones would read differently.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BuilderNeed {
    /// The line on which the instruction starts, from 1.
    pub line: usize,
    /// What is used there, such as `a heredoc`.
    pub feature: &'static str,
    /// Whether the classic builder cannot do it.
    pub buildkit: bool,
    /// The oldest Docker Engine that reads it as the validator did, as major and minor version.
    pub engine: (u32, u32),
}

impl Dockerfile {
    /// The longest text that is accepted, in bytes.
    pub const MAX_LEN: usize = 16 * 1024;

    /// Checks a text, and reports every fault with its line in [`Error::problems`].
    pub fn parse(text: impl AsRef<[u8]>) -> Result<Self> {
        let text = decode(text.as_ref()).map_err(|problem| Error::from_problems(vec![problem]))?;
        let findings = rules::check(text);
        if !findings.problems.is_empty() {
            return Err(Error::from_problems(findings.problems));
        }
        Ok(Self { text: text.to_owned(), needs: findings.needs, images: findings.images })
    }

    /// Like [`parse`](Self::parse), and reads at most one byte more than [`MAX_LEN`](Self::MAX_LEN).
    pub fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source
            .take(Self::MAX_LEN as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Error::io("cannot read the Dockerfile", error))?;
        Self::parse(bytes)
    }

    /// The text, exactly as it was given.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// What a builder must support. One that falls short has to refuse the text, not try it.
    pub fn needs(&self) -> &[BuilderNeed] {
        &self.needs
    }

    /// The images that `FROM` and `from` name, without stages and `scratch`, with the defaults of `ARG` filled in.
    ///
    /// A reference that depends on anything else is left out.
    pub fn images(&self) -> &[String] {
        &self.images
    }
}

fn decode(bytes: &[u8]) -> Result<&str, Problem> {
    let line_at = |offset: usize| 1 + bytes[..offset].iter().filter(|byte| **byte == b'\n').count();
    if bytes.len() > Dockerfile::MAX_LEN {
        return Err(problem(
            line_at(Dockerfile::MAX_LEN),
            "the Dockerfile passes 16 KiB here; move the bulk into a base image",
        ));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| problem(line_at(error.valid_up_to()), "the text is not UTF-8; save the file as UTF-8"))?;
    if !text.contains('\n') && text.trim_end().contains('\r') {
        return Err(problem(1, "the lines end in CR alone, so builders see one line; save the file with LF or CRLF"));
    }
    match text.find('\0') {
        Some(offset) => Err(problem(line_at(offset), "the text has a NUL byte; save the file as plain UTF-8")),
        None => Ok(text),
    }
}

fn problem(line: usize, message: impl Into<String>) -> Problem {
    Problem::new(message).in_field(FIELD).at_line(line)
}

impl fmt::Display for Dockerfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
