//! Keeps a sandbox alive exactly as long as it should be.
//!
//! The cluster ends a sandbox when its time to live runs out, which needs nobody alive on our side. An owner renews
//! a short one. A detached sandbox gets its idle limit, renewed only while a caller uses it. Renewal runs in the
//! background, so that a warm command costs no request for it.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use sandbox_core::{
    Error, ErrorKind, Result,
    util::{finish_even_if_dropped, lock},
};
use tokio::{
    sync::RwLock,
    time::{Instant, sleep},
};

use crate::{
    Dialect,
    api::{Cluster, gone},
    record::Record,
};

/// E2B caps a sandbox's run in whole hours, so every account allows this much.
pub(crate) const ASSURED_RUN: Duration = Duration::from_hours(1);
/// Covers the stop after a deadline, and the difference between our clock and the cluster's.
const MARGIN: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Lease {
    cluster: Arc<Cluster>,
    id: String,
    record: Record,
    owner: bool,
    users: AtomicUsize,
    /// Whether it was used since the last renewal.
    used: AtomicBool,
    state: Mutex<State>,
    /// Renewals share it, so that one which hangs holds up no other. Asking for the cap needs it alone.
    changing: RwLock<()>,
}

#[derive(Debug)]
struct State {
    renewed: Instant,
    /// The cluster is known to let it run until then.
    assured: SystemTime,
}

/// Counts as activity until it is dropped.
#[derive(Debug)]
pub(crate) struct Activity(Arc<Lease>);

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.used.store(true, SeqCst);
        self.0.users.fetch_sub(1, SeqCst);
    }
}

impl Lease {
    /// `started` is when the sandbox was made or last resumed.
    pub(crate) fn new(cluster: Arc<Cluster>, id: &str, record: Record, owner: bool, started: SystemTime) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            id: id.to_owned(),
            record,
            owner,
            users: 0.into(),
            used: false.into(),
            state: Mutex::new(State { renewed: Instant::now(), assured: started + ASSURED_RUN }),
            changing: RwLock::default(),
        })
    }

    pub(crate) fn length(&self) -> Duration {
        self.record.lease()
    }

    fn period(&self) -> Duration {
        self.length() / 4
    }

    /// Activity can come two periods after a renewal, and must still be followed by the whole idle limit.
    fn term(&self) -> Duration {
        let idle = if self.record.detached { self.record.idle_limit() + self.period() * 2 } else { Duration::ZERO };
        idle.max(self.length()).min(self.record.time_left())
    }

    pub(crate) async fn renew(&self) -> Result<()> {
        let _changing = self.changing.read().await;
        self.end_if_too_old().await?;
        let asked = Instant::now();
        if self.owner || self.record.detached {
            self.cluster.extend(&self.id, self.term()).await?;
        } else {
            // Another handle must not keep an owned sandbox alive after its owner.
            self.cluster.why_absent(&self.id).await.map_or(Ok(()), Err)?;
        }
        lock(&self.state).renewed = asked;
        Ok(())
    }

    /// Cube's time to live is an idle timer that traffic resets, so the maximum lifetime is also enforced here.
    async fn end_if_too_old(&self) -> Result<()> {
        if !self.record.time_left().is_zero() {
            return Ok(());
        }
        self.cluster.kill(&self.id).await?;
        Err(gone(&self.id))
    }

    /// Renews for as long as it is polled and the sandbox exists.
    pub(crate) async fn keep(self: Arc<Self>) {
        let mut pause = self.period();
        loop {
            sleep(pause.min(self.record.time_left()).max(Duration::from_millis(250))).await;
            let wanted = self.used.swap(false, SeqCst) || self.owner || self.users.load(SeqCst) > 0;
            // A request that hangs must not use up the lease while another could get through.
            let outcome = match wanted {
                true => tokio::time::timeout(self.period(), self.renew()).await,
                false => Ok(self.end_if_too_old().await),
            };
            pause = match outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Unavailable, "no reply came in time"))) {
                Ok(()) => self.period(),
                Err(error) if error.kind() == ErrorKind::SandboxGone => return,
                // It is paused, and has no time to live until it resumes.
                Err(error) if error.kind() == ErrorKind::Conflict => self.period(),
                Err(error) => {
                    tracing::warn!(sandbox = self.id, "the lease was not renewed: {error:#}");
                    self.used.fetch_or(wanted, SeqCst);
                    self.period() / 4
                }
            };
        }
    }

    /// Begins some activity. After a lull the sandbox may be about to expire, so it is renewed first.
    pub(crate) async fn begin(self: &Arc<Self>) -> Result<Activity> {
        self.users.fetch_add(1, SeqCst);
        let activity = Activity(self.clone());
        if !self.owner && lock(&self.state).renewed.elapsed() > self.period() * 2 {
            self.renew().await?;
        }
        Ok(activity)
    }

    /// Resuming starts a new run, as far as the provider's cap goes.
    pub(crate) fn restarted(&self, started: SystemTime) {
        lock(&self.state).assured = started + ASSURED_RUN;
    }

    /// Refuses a deadline that the provider would not let the sandbox reach.
    pub(crate) async fn admit(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        let needed = timeout.min(self.record.time_left());
        let deadline = SystemTime::now() + needed;
        if self.cluster.dialect == Dialect::Cube || deadline + MARGIN <= lock(&self.state).assured {
            return Ok(());
        }
        let assured = finish_even_if_dropped(self.clone().ask_for(needed + ASSURED_RUN)).await?;
        if deadline + MARGIN <= assured {
            return Ok(());
        }
        let left = assured.duration_since(SystemTime::now()).unwrap_or_default().saturating_sub(MARGIN);
        let message = format!(
            "the provider ends this sandbox's run before the command's deadline; give a timeout of at most {}, \
             or pause and resume the sandbox to start a new run",
            humantime::format_duration(Duration::from_secs(left.as_secs()))
        );
        Err(Error::new(ErrorKind::QuotaExceeded, message))
    }

    /// No call tells the account's cap, but a longer time to live is silently cut down to it.
    async fn ask_for(self: Arc<Self>, time: Duration) -> Result<SystemTime> {
        let _changing = self.changing.write().await;
        self.cluster.extend(&self.id, time).await?;
        let detail = self.cluster.detail(&self.id).await;
        self.cluster.extend(&self.id, self.term()).await?;
        let [started, ends] = detail?.ok_or_else(|| gone(&self.id))?.times();
        let mut state = lock(&self.state);
        state.assured = ends.max(started.map(|started| started + ASSURED_RUN)).unwrap_or(state.assured);
        Ok(state.assured)
    }
}
