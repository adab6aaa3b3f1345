//! The idle limit of a detached sandbox: callers keep moving the time at which its janitor ends it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use crate::host::Site;
use crate::state::janitor::whole_seconds;

#[derive(Debug)]
pub(super) struct Idle {
    file: File,
    pub(super) limit: Duration,
}

impl Idle {
    /// `None` for an owned sandbox. Attaching counts as activity.
    pub(super) fn open(site: &Site) -> io::Result<Option<Self>> {
        let Some(detached) = &site.record.detached else { return Ok(None) };
        let file =
            File::options().write(true).create(true).truncate(false).open(site.host.state.file(site.name, "idle"))?;
        let idle = Self { file, limit: detached.idle_limit };
        idle.write().map(|()| Some(idle))
    }

    pub(super) fn touch(&self) {
        if let Err(error) = self.write() {
            tracing::warn!("the sandbox may end early, as its activity cannot be recorded: {error}");
        }
    }

    /// The line always has the same length, so the janitor never finds the file empty.
    fn write(&self) -> io::Result<()> {
        self.file.write_all_at(format!("{:<20}\n", whole_seconds(SystemTime::now() + self.limit)).as_bytes(), 0)
    }
}
