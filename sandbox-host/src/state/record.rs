//! What is stored about each sandbox, so that another process can list it, connect to it or remove it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sandbox_core::{Error, ErrorKind, Limits, Network, Result, SandboxId, SandboxInfo, SandboxState};
use serde::{Deserialize, Serialize};

use crate::policy::Policy;
use crate::{Mechanism, NAME};

pub(crate) const VERSION: u32 = 1;

/// A sandbox's name: sixteen hexadecimal digits, whose value also marks its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(u64);

impl Name {
    /// Every name has this as its highest bit, and the next one clear. No real limit is that large.
    const FLOOR: u64 = 1 << 62;
    /// The digits that differ between the sandboxes of one owner.
    const SERIAL_BITS: u32 = 24;

    pub(crate) fn random() -> Self {
        Self(Self::FLOOR | random_number())
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let name = Self(u64::from_str_radix(text, 16).ok()?);
        (name.0 >> 61 == Self::FLOOR >> 61 && name.to_string() == text).then_some(name)
    }

    /// A name with the same [`prefix`](Self::prefix).
    pub(crate) fn sibling(self, serial: u32) -> Self {
        Self(self.0 ^ u64::from(serial % (1 << Self::SERIAL_BITS)))
    }

    pub(crate) fn prefix(self) -> String {
        format!("{:x}", self.0 >> Self::SERIAL_BITS)
    }

    pub(crate) fn id(self) -> SandboxId {
        SandboxId::new(NAME, &self.to_string()).expect("hexadecimal digits are a valid name")
    }

    pub(crate) fn gone(self) -> Error {
        Error::new(
            ErrorKind::SandboxGone,
            format!("the sandbox {} was destroyed or has expired; make another", self.id()),
        )
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn mark(self) -> crate::linux::mark::Mark {
        crate::linux::mark::Mark { sandbox: self.0, command: None }
    }

    /// Apart from the sandbox's own, so that stopping every command spares the janitor.
    #[cfg(target_os = "linux")]
    pub(crate) fn janitor_mark(self) -> crate::linux::mark::Mark {
        Self(self.0 | Self::FLOOR >> 1).mark()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// 61 random bits, which is less than any name.
pub(crate) fn random_number() -> u64 {
    u64::from_str_radix(&sandbox_core::util::random_hex(8), 16).expect("the digits are hexadecimal") >> 3
}

/// The content of `NAME.json`. The file is locked for as long as the sandbox's owner or janitor lives.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) version: u32,
    pub(crate) mechanism: Mechanism,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) profile: Option<String>,
    pub(crate) created: SystemTime,
    pub(crate) expires: SystemTime,
    pub(crate) limits: Limits,
    pub(crate) workspace: PathBuf,
    pub(crate) host_folder: bool,
    pub(crate) cache: PathBuf,
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) detached: Option<Detached>,
}

/// What `connect` needs. An owned sandbox stores none of this, so its variables never reach the disk.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Detached {
    pub(crate) key: Option<String>,
    pub(crate) idle_limit: Duration,
    pub(crate) policy: Policy,
    pub(crate) network: Network,
    pub(crate) environment: BTreeMap<String, String>,
}

impl Record {
    pub(crate) fn parse(name: Name, bytes: &[u8]) -> Result<Self> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(record) if record.version == VERSION => Ok(record),
            _ => {
                let id = name.id();
                let message = format!("the record of {id} is damaged or from a later release; upgrade, or destroy it");
                Err(Error::new(ErrorKind::Corrupt, message))
            }
        }
    }

    pub(crate) fn info(&self, name: Name, alive: bool) -> SandboxInfo {
        let mut info = SandboxInfo::new(name.id());
        info.state = if alive { SandboxState::Running } else { SandboxState::Stopped };
        info.detached = self.detached.is_some();
        info.labels = self.labels.clone();
        info.profile = self.profile.clone();
        (info.created, info.expires) = (Some(self.created), Some(self.expires));
        info
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("mechanism", &self.mechanism)
            .field("workspace", &self.workspace)
            .finish_non_exhaustive()
    }
}
