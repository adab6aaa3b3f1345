//! The names of sandboxes, and of the containers that we make. They are stored in the daemon, so they must not change.

use sandbox_core::util::{random_hex, sha256_hex};
use sandbox_core::{Error, ErrorKind, Result, SandboxId};

use crate::claim::Claim;
use crate::daemon::facts::Facts;

pub(crate) const BACKEND: &str = "docker";
/// Begins the name of everything that we make.
pub(crate) const PREFIX: &str = "sandbox-runner-";

const DAEMON_DIGITS: usize = 6;
const CONTAINER_DIGITS: usize = 16;

/// What a container of ours is for, as its name tells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Sandbox,
    /// A set-up run. It has no labels, since `commit` would copy them, so its name carries the claim.
    Setup(Claim),
    /// Never started: it is there so that the daemon fills a volume.
    Helper(Claim),
}

impl Role {
    pub(crate) fn of(name: &str) -> Option<Self> {
        let (role, rest) = name.trim_start_matches('/').strip_prefix(PREFIX)?.split_once('-')?;
        let claim = || rest.rsplit_once('-')?.0.parse().ok();
        match role {
            "box" => Some(Self::Sandbox),
            "setup" => claim().map(Self::Setup),
            "helper" => claim().map(Self::Helper),
            _ => None,
        }
    }
}

/// The daemon lets only one container have a name, which is what makes creation by key idempotent.
pub(crate) fn sandbox(key: Option<&str>) -> String {
    format!("{PREFIX}box-{}", key.map_or_else(|| random_hex(8), |key| sha256_hex(key)[..32].to_owned()))
}

pub(crate) fn setup() -> String {
    format!("{PREFIX}setup-{}-{}", Claim::now(), random_hex(6))
}

pub(crate) fn helper() -> String {
    format!("{PREFIX}helper-{}-{}", Claim::now(), random_hex(6))
}

/// Made from the container's id and not its name, so that a key's next sandbox is never taken for its last.
pub(crate) fn sandbox_id(facts: &Facts, container: &str) -> Result<SandboxId> {
    SandboxId::new(
        BACKEND,
        &format!("{}-{}", daemon_mark(facts), container.get(..CONTAINER_DIGITS).unwrap_or(container)),
    )
}

/// The start of the container's id, or `None` for an id that no daemon gave out.
pub(crate) fn container_of<'a>(facts: &Facts, id: &'a SandboxId) -> Result<Option<&'a str>> {
    let is_hex = |text: &str, length| text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    match id.name().split_once('-') {
        Some((mark, container)) if is_hex(mark, DAEMON_DIGITS) && is_hex(container, CONTAINER_DIGITS) => {
            if mark == daemon_mark(facts) {
                return Ok(Some(container));
            }
            let message = format!("the sandbox {id} belongs to another Docker daemon; connect to the one that made it");
            Err(Error::new(ErrorKind::Mismatch, message))
        }
        _ => Ok(None),
    }
}

fn daemon_mark(facts: &Facts) -> String {
    sha256_hex(&facts.id)[..DAEMON_DIGITS].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::recorded;

    #[test]
    fn a_name_tells_the_role() {
        assert_eq!(Role::of(&sandbox(Some("key"))), Some(Role::Sandbox));
        assert!(matches!(Role::of(&format!("/{}", setup())), Some(Role::Setup(_))));
        assert!(matches!(Role::of(&helper()), Some(Role::Helper(_))));
        for foreign in ["postgres", "my-sandbox-runner-box-1", "sandbox-runner-web-1", "sandbox-runner-setup-db"] {
            assert_eq!(Role::of(foreign), None, "{foreign}");
        }
    }

    #[test]
    fn an_id_belongs_to_one_daemon() {
        let (here, there) = (recorded::docker_20(), recorded::rootless());
        let id = sandbox_id(&here, &"ab".repeat(32)).unwrap();
        assert_eq!(container_of(&here, &id).unwrap(), Some("abababababababab"));
        assert_eq!(container_of(&there, &id).unwrap_err().kind(), ErrorKind::Mismatch);
        assert_eq!(container_of(&here, &"docker:postgres".parse().unwrap()).unwrap(), None);
    }
}
