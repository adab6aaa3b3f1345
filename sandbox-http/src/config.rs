//! The router's limits.

use std::time::Duration;

use sandbox_core::util::duration_text;
use sandbox_core::{Error, Problem, Result};
use serde::Deserialize;

/// The most bytes in a request's body. A Dockerfile of the largest size fits, however it is escaped.
pub(crate) const MAX_BODY: usize = 128 << 10;
/// The most bytes in one WebSocket message from a client.
pub(crate) const MAX_FRAME: usize = 256 << 10;
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const TICKET_LIFETIME: Duration = Duration::from_mins(2);

/// The limits that an installation can change. It is the `[http]` table of `sandbox.toml`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct HttpConfig {
    #[serde(with = "duration_text")]
    pub(crate) idle_disconnect: Duration,
    #[serde(with = "duration_text")]
    pub(crate) recheck: Duration,
    pub(crate) max_builds: usize,
    pub(crate) max_relays: usize,
}

impl Default for HttpConfig {
    fn default() -> Self {
        let (idle_disconnect, recheck) = (Duration::from_secs(900), Duration::from_mins(1));
        Self { idle_disconnect, recheck, max_builds: 2, max_relays: 256 }
    }
}

impl HttpConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Closes a terminal or desktop that has been idle this long: 60 seconds to 24 hours, and 900 seconds by default.
    pub fn idle_disconnect(self, idle_disconnect: Duration) -> Self {
        Self { idle_disconnect, ..self }
    }

    /// How often an open terminal's or desktop's access is checked again: 1 second to the default of 1 minute.
    pub fn recheck(self, recheck: Duration) -> Self {
        Self { recheck, ..self }
    }

    /// How many builds and pulls may run at once in this process: 1 to 64, and 2 by default.
    pub fn max_builds(self, max_builds: usize) -> Self {
        Self { max_builds, ..self }
    }

    /// How many terminals and desktops may be open at once in this process: 1 to 65,536, and 256 by default.
    pub fn max_relays(self, max_relays: usize) -> Self {
        Self { max_relays, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let seconds = |least, most| Duration::from_secs(least)..=Duration::from_secs(most);
        let rules = [
            ("idle_disconnect", seconds(60, 86_400).contains(&self.idle_disconnect), "60s to 24h"),
            ("recheck", seconds(1, 60).contains(&self.recheck), "1s to 60s"),
            ("max_builds", (1..=64).contains(&self.max_builds), "1 to 64"),
            ("max_relays", (1..=65_536).contains(&self.max_relays), "1 to 65536"),
        ];
        let problems: Vec<_> = (rules.into_iter().filter(|(_, holds, _)| !holds))
            .map(|(field, _, range)| Problem::new(format!("out of range; give {range}")).in_field(field))
            .collect();
        if problems.is_empty() { Ok(()) } else { Err(Error::from_problems(problems)) }
    }
}
