//! A lease that one holder has at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::SessionStore;
use crate::Result;
use crate::util::random_hex;

/// The exclusive hold of a name across replicas.
///
/// It renews itself until it is released or dropped. If its process dies, the name is free again after the lifetime.
#[derive(Debug)]
pub struct Slot {
    lost: CancellationToken,
    held: DropGuard,
    keeper: JoinHandle<Result<()>>,
}

impl Slot {
    /// Takes the slot called `name`, or returns `None` at once if someone holds it.
    pub async fn acquire(store: Arc<dyn SessionStore>, name: &str, lifetime: Duration) -> Result<Option<Self>> {
        let lease = Lease { store, key: format!("slot:{name}"), holder: random_hex(16), lifetime };
        let asked = Instant::now();
        if !lease.store.put_if(&lease.key, None, &lease.holder, lifetime).await? {
            return Ok(None);
        }
        let (lost, released) = (CancellationToken::new(), CancellationToken::new());
        let (report_loss, held) = (lost.clone().drop_guard(), released.clone().drop_guard());
        let keeper = tokio::spawn(async move {
            released.run_until_cancelled(lease.renew_until_lost(asked)).await;
            drop(report_loss);
            lease.store.remove_if(&lease.key, &lease.holder).await.map(drop)
        });
        Ok(Some(Self { lost, held, keeper }))
    }

    /// Resolves once the hold can no longer be vouched for: the store forgot it, or was out of reach for a lifetime.
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// Frees the slot and waits until that is done. Dropping it does the same in the background.
    pub async fn release(self) -> Result<()> {
        drop(self.held);
        // The task can fail only when the runtime is shutting down, and then the lifetime frees the slot.
        self.keeper.await.unwrap_or(Ok(()))
    }
}

struct Lease {
    store: Arc<dyn SessionStore>,
    key: String,
    holder: String,
    lifetime: Duration,
}

impl Lease {
    /// Time is counted from before each request, so the holder gives up no later than the store lets another in.
    async fn renew_until_lost(&self, mut confirmed: Instant) {
        while let Ok(Some(asked)) = timeout(self.lifetime.saturating_sub(confirmed.elapsed()), self.renew()).await {
            confirmed = asked;
        }
    }

    async fn renew(&self) -> Option<Instant> {
        loop {
            sleep(self.lifetime / 4).await;
            let asked = Instant::now();
            match self.store.put_if(&self.key, Some(&self.holder), &self.holder, self.lifetime).await {
                Ok(renewed) => return renewed.then_some(asked),
                Err(error) => tracing::debug!(%error, key = self.key, "cannot renew a slot; trying again"),
            }
        }
    }
}
