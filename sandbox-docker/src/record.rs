//! What a container remembers of its sandbox, so that any process can list it, connect to it or sweep it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandbox_core::{Limits, Network, PinnedImage, SandboxId, SandboxInfo, SandboxState};
use serde::{Deserialize, Serialize};

use crate::config::Transport;
use crate::folder::User;

/// The record is one label, because a container also inherits whatever labels its image has.
const RECORD_LABEL: &str = "sandbox-runner.record";
pub(crate) const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) format: u32,
    pub(crate) claim: String,
    pub(crate) transport: Transport,
    pub(crate) user: User,
    /// As it was made. An allow-list may have been narrowed since, which the guest remembers.
    pub(crate) network: Network,
    pub(crate) limits: Limits,
    pub(crate) host_folder: bool,
    #[serde(default)]
    pub(crate) read_only: bool,
    #[serde(default)]
    pub(crate) docker_socket: bool,
    pub(crate) detached: bool,
    pub(crate) created_ms: u64,
    pub(crate) idle_limit_ms: u64,
    pub(crate) max_lifetime_ms: u64,
    pub(crate) image: PinnedImage,
    pub(crate) profile: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

impl Record {
    /// `None` for a container that is not ours, or that a later release made.
    pub(crate) fn read(labels: &HashMap<String, String>) -> Option<Self> {
        serde_json::from_str(labels.get(RECORD_LABEL)?).ok().filter(|record: &Self| record.format == FORMAT)
    }

    /// The record, and each of the spec's labels on its own for the daemon to filter by.
    pub(crate) fn to_labels(&self) -> HashMap<String, String> {
        let record = serde_json::to_string(self).expect("a record has only text keys");
        let searchable = self.labels.iter().map(|(name, value)| (docker_label(name), value.clone()));
        searchable.chain([(RECORD_LABEL.to_owned(), record)]).collect()
    }

    /// Names a power of this sandbox that `asked` would not have, for which one cannot stand in for the other.
    pub(crate) fn power_beyond(&self, asked: &Self) -> Option<&'static str> {
        let powers = |it: &Self| {
            [
                (it.docker_socket, "the Docker socket"),
                (it.network == Network::Open, "an open network"),
                (it.host_folder, "a host folder"),
                (!it.read_only, "a writable workspace"),
            ]
        };
        powers(self)
            .into_iter()
            .zip(powers(asked))
            .find_map(|((has, name), (wanted, _))| (has && !wanted).then_some(name))
    }

    pub(crate) fn idle_limit(&self) -> Duration {
        Duration::from_millis(self.idle_limit_ms)
    }

    pub(crate) fn max_lifetime(&self) -> Duration {
        Duration::from_millis(self.max_lifetime_ms)
    }

    pub(crate) fn expires(&self) -> Option<SystemTime> {
        self.created()?.checked_add(self.max_lifetime())
    }

    fn created(&self) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.created_ms))
    }

    pub(crate) fn info(&self, id: SandboxId, state: SandboxState) -> SandboxInfo {
        let mut info = SandboxInfo::new(id);
        info.state = state;
        info.detached = self.detached;
        info.labels = self.labels.clone();
        info.image = Some(self.image.clone());
        info.profile = self.profile.clone();
        info.created = self.created();
        info.expires = self.expires();
        info
    }
}

/// The container's label for one of the spec's.
pub(crate) fn docker_label(name: &str) -> String {
    format!("sandbox-runner.label.{name}")
}

pub(crate) fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Detached sandboxes outlive an upgrade, so every later release must read this text.
    const FIRST_FORMAT: &str = r#"{"format":1,"claim":"1700000000-none-7","transport":"guest",
        "user":{"uid":10001,"gid":10001},"network":{"allow":["example.com"]},"limits":{"memory":"2g","pids":512},
        "host_folder":false,"detached":true,"created_ms":1700000000000,"idle_limit_ms":1800000,"max_lifetime_ms":86400000,
        "image":"sha256:0000000000000000000000000000000000000000000000000000000000000000","profile":"node",
        "labels":{"team":"a"}}"#;

    fn read(text: &str) -> Option<Record> {
        Record::read(&HashMap::from([(RECORD_LABEL.to_owned(), text.to_owned())]))
    }

    pub(crate) fn example() -> Record {
        read(FIRST_FORMAT).unwrap()
    }

    #[test]
    fn the_first_format_is_read_and_written() {
        assert_eq!(example().expires(), Some(UNIX_EPOCH + Duration::from_secs(1_700_086_400)));
        assert_eq!(Record::read(&example().to_labels()), Some(example()));
    }

    #[test]
    fn a_sandbox_stands_in_only_for_one_with_no_less_power() {
        let least = Record { read_only: true, ..example() };
        for (more, power) in [
            (Record { docker_socket: true, ..least.clone() }, "the Docker socket"),
            (Record { network: Network::Open, ..least.clone() }, "an open network"),
            (Record { host_folder: true, ..least.clone() }, "a host folder"),
            (Record { read_only: false, ..least.clone() }, "a writable workspace"),
        ] {
            assert_eq!(more.power_beyond(&least), Some(power));
            assert_eq!((more.power_beyond(&more), least.power_beyond(&more)), (None, None));
        }
    }

    #[test]
    fn another_format_is_not_guessed_at() {
        assert_eq!(read(&FIRST_FORMAT.replace(r#""format":1"#, r#""format":2"#)), None);
        assert_eq!(read("{"), None);
    }
}
