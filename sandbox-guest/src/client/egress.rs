//! The allow-list, as several clients of one sandbox share it.
//!
//! Each client enforces the list in its own proxy. A change is also left with the guest, so that another process
//! does not reopen what was closed. The guest is not trusted: its word can only narrow the list that this client was
//! given by its own caller.

use std::sync::Mutex;

use sandbox_core::util::lock;
use sandbox_core::{HostRule, Network};
use sandbox_egress::Proxy;

#[derive(Debug)]
pub(super) struct Egress {
    pub(super) proxy: Proxy,
    ceiling: Mutex<Vec<HostRule>>,
}

impl Egress {
    pub(super) fn new(rules: &[HostRule]) -> Self {
        Self { proxy: Proxy::new(rules.to_vec()), ceiling: Mutex::new(rules.to_vec()) }
    }

    /// Applies the caller's own list, and returns the text for the guest to keep.
    pub(super) fn replace(&self, rules: &[HostRule]) -> String {
        let mut ceiling = lock(&self.ceiling);
        *ceiling = rules.to_vec();
        self.proxy.set_rules(rules.to_vec());
        rules.iter().map(|rule| format!("{rule}\n")).collect()
    }

    /// Applies the list that the guest says another client has set.
    pub(super) fn narrow(&self, text: &[u8]) {
        let text = String::from_utf8_lossy(text);
        let theirs: Vec<_> = text.lines().take(Network::MAX_RULES).filter_map(|line| line.parse().ok()).collect();
        let ceiling = lock(&self.ceiling);
        self.proxy.set_rules(common(&ceiling, &theirs));
    }
}

/// The rules of either list that lie within a rule of the other.
fn common(first: &[HostRule], second: &[HostRule]) -> Vec<HostRule> {
    let within = |rule: &&HostRule, others: &[HostRule]| others.iter().any(|other| covers(other, rule));
    let from_first = first.iter().filter(|rule| within(rule, second));
    from_first.chain(second.iter().filter(|rule| within(rule, first) && !first.contains(rule))).cloned().collect()
}

fn covers(wide: &HostRule, narrow: &HostRule) -> bool {
    let ports = || match (wide.ports(), narrow.ports()) {
        (Some(wide), Some(narrow)) => narrow.iter().all(|port| wide.contains(port)),
        (wide, _) => wide.is_none(),
    };
    wide.host().strip_prefix('*').map_or(wide.host() == narrow.host(), |suffix| narrow.host().ends_with(suffix))
        && (wide.allows_private() || !narrow.allows_private())
        && ports()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_cannot_widen_the_list() {
        for (own, claimed, expected) in [
            ("a.test b.test", "b.test c.test", "b.test"),
            ("*.a.test", "x.a.test a.test xa.test *.y.a.test", "x.a.test *.y.a.test"),
            ("x.a.test", "*.a.test", "x.a.test"),
            ("a.test", "a.test:* a.test:22 a.test+private", "a.test"),
            ("a.test:*+private", "a.test:22", "a.test:22"),
            ("a.test", "", ""),
            ("", "a.test", ""),
        ] {
            let rules = |text: &str| text.split_whitespace().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>();
            assert_eq!(common(&rules(own), &rules(claimed)), rules(expected), "{own} and {claimed}");
        }
    }
}
