//! The one error type.

use std::{fmt, io, sync::Arc};

use serde::Serialize;

/// The result of every fallible call in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
        /// What went wrong, cut by what the caller does next.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind { $($(#[$doc])* $kind,)* }

        impl ErrorKind {
            /// The stable name that JSON output uses, such as `program_not_found`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }
        }
    };
}

kinds! {
    /// An argument, setting or file is malformed. The same call will fail again.
    InvalidInput = "invalid_input",
    /// The backend cannot do or enforce what was asked. Nothing ran.
    Unsupported = "unsupported",
    /// The installation, the caller's role or the provider's credentials do not allow it.
    Forbidden = "forbidden",
    /// The backend or a store cannot be reached. A later call may work.
    Unavailable = "unavailable",
    /// There is no room at present: no free process, slot or request. A later call may work.
    Busy = "busy",
    /// Something other than a command did not finish in time. A command's deadline is a result instead.
    DeadlineExceeded = "deadline_exceeded",
    /// Something is larger than its stated limit.
    TooLarge = "too_large",
    /// The thing exists already, is in use, or was changed by someone else.
    Conflict = "conflict",
    /// The sandbox was destroyed or has expired.
    SandboxGone = "sandbox_gone",
    /// The sandbox or snapshot belongs to another backend, daemon, cluster or base image.
    Mismatch = "mismatch",
    /// Contact with the sandbox ended in mid-operation, so the outcome is unknown.
    Lost = "lost",
    /// The sandbox or the provider sent something malformed.
    Protocol = "protocol",
    /// The command's program does not exist in the sandbox.
    ProgramNotFound = "program_not_found",
    /// The command's program exists and cannot be executed.
    NotExecutable = "not_executable",
    /// The command's working directory does not exist.
    DirectoryNotFound = "directory_not_found",
    /// The file, folder or record does not exist.
    NotFound = "not_found",
    /// The file's permissions or the sandbox's confinement do not allow it.
    PermissionDenied = "permission_denied",
    /// A folder where a file was needed, or the reverse, or a device or FIFO.
    WrongFileType = "wrong_file_type",
    /// The disk or tmpfs is full.
    NoSpace = "no_space",
    /// Nothing listens on the port.
    PortClosed = "port_closed",
    /// The pinned image or template is not present.
    ImageMissing = "image_missing",
    /// The catalogue has no such profile.
    UnknownProfile = "unknown_profile",
    /// The profile has no image yet.
    ProfileNotBuilt = "profile_not_built",
    /// An image build, pull or push, or a set-up script, failed.
    BuildFailed = "build_failed",
    /// No node of the cluster can take the sandbox.
    Unschedulable = "unschedulable",
    /// The sandbox would exceed a quota of the cluster or account.
    QuotaExceeded = "quota_exceeded",
    /// The cluster took the sandbox off its node.
    Evicted = "evicted",
    /// The sandbox as a whole ran out of memory and was ended.
    OutOfMemory = "out_of_memory",
    /// Stored data is damaged, or was written by a later release.
    Corrupt = "corrupt",
    /// Any other failure; the message says which.
    Other = "other",
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::NotFound => Self::NotFound,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::PermissionDenied,
            Io::IsADirectory | Io::NotADirectory => Self::WrongFileType,
            Io::StorageFull | Io::QuotaExceeded => Self::NoSpace,
            Io::AlreadyExists | Io::DirectoryNotEmpty | Io::ResourceBusy => Self::Conflict,
            Io::InvalidInput | Io::InvalidFilename => Self::InvalidInput,
            Io::FileTooLarge | Io::ArgumentListTooLong => Self::TooLarge,
            Io::WouldBlock => Self::Busy,
            Io::TimedOut => Self::DeadlineExceeded,
            _ => Self::Other,
        }
    }
}

/// One fault in a piece of input, with where it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// The field or key at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// The line at fault, counted from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    /// The cause and the remedy.
    pub message: String,
}

impl Problem {
    /// A problem with no position yet.
    pub fn new(message: impl Into<String>) -> Self {
        Self { field: None, line: None, message: message.into() }
    }

    /// Names the field at fault.
    pub fn in_field(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    /// Names the line at fault.
    pub fn at_line(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.field, self.line) {
            (Some(field), Some(line)) => write!(f, "{field}, line {line}: ")?,
            (Some(field), None) => write!(f, "{field}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

/// A failure of the sandbox or of the call. A command that fails is an [`Output`](crate::Output), not an error.
///
/// The message names the cause and the remedy. The alternate form, `{error:#}`, adds the chain of sources.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    may_have_started: bool,
    problems: Vec<Problem>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error whose message names the cause and the remedy.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let may_have_started = kind == ErrorKind::Lost;
        Self(Box::new(Inner { kind, message: message.into(), may_have_started, problems: Vec::new(), source: None }))
    }

    /// An [`InvalidInput`](ErrorKind::InvalidInput) error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An [`InvalidInput`](ErrorKind::InvalidInput) error that lists every fault found.
    pub fn from_problems(problems: Vec<Problem>) -> Self {
        let mut error = Self::invalid(problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"));
        error.0.problems = problems;
        error
    }

    /// The failure of an operating system call; `action` reads like "cannot open /a/b".
    pub fn io(action: impl fmt::Display, source: io::Error) -> Self {
        // An error of ours that crossed an `AsyncRead` or `AsyncWrite` comes back as it was.
        source
            .downcast::<Self>()
            .unwrap_or_else(|source| Self::new(source.kind().into(), format!("{action}: {source}")))
    }

    /// Attaches the underlying cause.
    pub fn with_source(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    /// Records that the command may have started before this failure.
    pub fn after_start(mut self) -> Self {
        self.0.may_have_started = true;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the command may have started. If not, it is safe to run it again.
    pub fn may_have_started(&self) -> bool {
        self.0.may_have_started
    }

    /// The fields and lines at fault, where the input has them.
    pub fn problems(&self) -> &[Problem] {
        &self.0.problems
    }
}

/// This is what `?` in `main` and `unwrap` print, so it leaves out the parts that say nothing.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { kind, message, may_have_started, problems, source } = &*self.0;
        let mut fields = f.debug_struct("Error");
        fields.field("kind", kind).field("message", message);
        if *may_have_started {
            fields.field("may_have_started", may_have_started);
        }
        if !problems.is_empty() {
            fields.field("problems", problems);
        }
        if let Some(source) = source {
            fields.field("source", source);
        }
        fields.finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if f.alternate() {
            let mut last = String::new();
            for cause in std::iter::successors(std::error::Error::source(self), |cause| cause.source()) {
                // Some errors end their own text with their source's.
                let cause = cause.to_string();
                if !last.ends_with(&cause) {
                    write!(f, ": {cause}")?;
                }
                last = cause;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_debug_form_has_only_the_parts_that_are_set() {
        let error = Error::invalid("no");
        assert_eq!(format!("{error:?}"), r#"Error { kind: InvalidInput, message: "no" }"#);
        let full = format!("{:?}", error.after_start().with_source("why"));
        assert!(full.ends_with(r#"may_have_started: true, source: "why" }"#), "{full}");
    }

    #[test]
    fn the_long_form_says_each_cause_once() {
        let inner = Error::invalid("cannot read: gone").with_source("gone");
        assert_eq!(format!("{:#}", Error::invalid("no").with_source(inner)), "no: cannot read: gone");
    }
}
