//! Gives the commands' user an entry in an image's `passwd` and `group`, which `whoami`, ssh and many tools need.

use crate::container::SCRATCH as HOME;
use crate::folder::User;

const NAME: &str = "sandbox";

/// The image's `passwd` with `user` at home in the scratch folder. An account that has the uid keeps its name.
pub(super) fn passwd(original: &str, user: User) -> String {
    let uid = user.uid.to_string();
    let (ours, others): (Vec<_>, Vec<_>) = original.lines().partition(|line| field(line, 2) == Some(&uid));
    let name = ours.first().and_then(|line| field(line, 0)).map_or_else(|| free_name(original, &uid), str::to_owned);
    let entry = format!("{name}:x:{uid}:{}::{HOME}:/bin/sh", user.gid);
    others.into_iter().chain([entry.as_str(), ""]).collect::<Vec<_>>().join("\n")
}

/// The image's `group`, with a name for the user's group if it had none.
pub(super) fn group(original: &str, user: User) -> String {
    let gid = user.gid.to_string();
    if original.lines().any(|line| field(line, 2) == Some(&gid)) {
        return original.to_owned();
    }
    let entry = format!("{}:x:{gid}:", free_name(original, &gid));
    original.lines().chain([entry.as_str(), ""]).collect::<Vec<_>>().join("\n")
}

fn field(line: &str, index: usize) -> Option<&str> {
    line.split(':').nth(index)
}

fn free_name(file: &str, id: &str) -> String {
    if file.lines().any(|line| field(line, 0) == Some(NAME)) { format!("{NAME}{id}") } else { NAME.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER: User = User { uid: 1000, gid: 20 };

    #[test]
    fn the_user_gets_exactly_one_entry() {
        let entry = |name: &str| format!("{name}:x:1000:20::{HOME}:/bin/sh\n");
        assert_eq!(passwd("", USER), entry("sandbox"));
        assert_eq!(
            passwd("root:x:0:0::/root:/bin/sh", USER),
            format!("root:x:0:0::/root:/bin/sh\n{}", entry("sandbox"))
        );
        assert_eq!(passwd("node:x:1000:1000::/home/node:/bin/bash\n", USER), entry("node"));
        assert_eq!(passwd("sandbox:x:5:5:::\n", USER), format!("sandbox:x:5:5:::\n{}", entry("sandbox1000")));
    }

    #[test]
    fn a_group_is_added_only_when_it_has_no_name() {
        assert_eq!(group("dialout:x:20:\n", USER), "dialout:x:20:\n");
        assert_eq!(group("root:x:0:", USER), "root:x:0:\nsandbox:x:20:\n");
    }
}
