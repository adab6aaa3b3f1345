//! Tells running commands which hosts were refused.

use std::sync::{Arc, Mutex, Weak};

use sandbox_core::util::lock;

/// The sandbox chooses the names, so it must not be able to fill the caller's memory with them.
const MAX_HOSTS: usize = 64;

type Hosts = Mutex<Vec<String>>;

#[derive(Debug, Default)]
pub(super) struct DeniedLog {
    watches: Mutex<Vec<Weak<Hosts>>>,
}

/// The hosts that were refused since [`Proxy::watch_denied`](crate::Proxy::watch_denied) made this.
#[derive(Debug)]
pub struct DeniedWatch(Arc<Hosts>);

impl DeniedLog {
    pub(super) fn watch(&self) -> DeniedWatch {
        let hosts = Arc::default();
        let mut watches = lock(&self.watches);
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&hosts));
        DeniedWatch(hosts)
    }

    pub(super) fn record(&self, host: &str) {
        for watch in lock(&self.watches).iter().filter_map(Weak::upgrade) {
            let mut hosts = lock(&watch);
            if hosts.len() < MAX_HOSTS && !hosts.iter().any(|known| known == host) {
                hosts.push(host.to_owned());
            }
        }
    }
}

impl DeniedWatch {
    /// The first 64, once each and in order, as a rule would name them: `host`, or `host:port` unless the port is 80
    /// or 443. A host is here before its client hears of the refusal.
    pub fn hosts(&self) -> Vec<String> {
        lock(&self.0).clone()
    }
}
