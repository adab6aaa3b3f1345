//! A lock for each name, which costs nothing once nobody holds or awaits it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as Queue, OwnedMutexGuard};

use crate::util::lock;

pub(super) type Turn = OwnedMutexGuard<()>;

#[derive(Debug)]
pub(super) struct Turns(Mutex<BTreeMap<String, Weak<Queue<()>>>>);

impl Turns {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(super) async fn take(&self, name: &str) -> Turn {
        self.queue(name).lock_owned().await
    }

    fn queue(&self, name: &str) -> Arc<Queue<()>> {
        let mut queues = lock(&self.0);
        queues.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = Arc::default();
            queues.insert(name.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}
