//! Sandboxes made ahead of need.

use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::pin::pin;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::util::{finish_even_if_dropped, lock};
use crate::{Capability, Command, Error, ErrorKind, Output, Result, Runner, Sandbox, SandboxSpec, Swappable};

/// How often the stock is checked, and a failed refill tried again.
const TEND_INTERVAL: Duration = Duration::from_secs(5);
/// A sandbox that takes longer to answer is taken for dead.
const PROBE_LIMIT: Duration = Duration::from_secs(30);
/// While there is stock, a refill waits this long, so that it does not compete with the command of the caller
/// who caused it.
const REFILL_DELAY: Duration = Duration::from_millis(20);
/// More at once would only take processors from the commands that are running.
const MOST_REFILLS: usize = 4;

/// The bounds of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolConfig {
    ready: usize,
    max_live: usize,
    wait: Duration,
    max_age: Duration,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self { ready: 2, max_live: 32, wait: Duration::from_mins(1), max_age: Duration::from_mins(10) }
    }
}

impl PoolConfig {
    /// The defaults named on each method.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps this many sandboxes ready for each spec in use. The default is 2.
    pub fn ready(self, ready: usize) -> Self {
        Self { ready, ..self }
    }

    /// Limits the sandboxes that exist at once: starting, ready, in use or being removed. The default is 32.
    pub fn max_live(self, max_live: usize) -> Self {
        Self { max_live, ..self }
    }

    /// Lets a caller queue this long at the limit before it is told [`Busy`](ErrorKind::Busy). The default is 1 minute.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Replaces a sandbox that has been ready this long, and stops stocking a spec that nobody has asked for in that
    /// time unless it was [warmed](Pool::warm). The default is 10 minutes.
    pub fn max_age(self, max_age: Duration) -> Self {
        Self { max_age, ..self }
    }
}

/// What a [`Pool`] holds at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Sandboxes ready to be taken, of all specs.
    pub ready: usize,
    /// Sandboxes that count against the limit.
    pub live: usize,
    /// Callers in the queue.
    pub waiting: usize,
}

/// Keeps sandboxes ready, so that a caller gets a fresh one without waiting for it to start or to be removed.
///
/// Each is used once and never handed on. Clones share the stock, which goes with the last of them.
///
/// ```no_run
/// # use sandbox_core::{Command, Result, Runner, SandboxSpec, agent::{Pool, PoolConfig}};
/// # async fn example(runner: Runner, spec: SandboxSpec) -> Result<()> {
/// let pool = Pool::new(runner, PoolConfig::new().ready(4))?;
/// pool.warm(spec.clone()).await?;
/// let output = pool.run(spec, Command::shell("echo $((6 * 7))")).await?;
/// pool.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    runner: Runner,
    config: PoolConfig,
    state: Mutex<State>,
    /// Callers pass through it one at a time, in the order in which they came.
    queue: tokio::sync::Mutex<()>,
    changed: Arc<Notify>,
    tender: Once,
}

#[derive(Debug, Default)]
struct State {
    shelves: HashMap<SandboxSpec, Shelf>,
    live: usize,
    /// Of those, how many are being removed, and so are about to make room.
    leaving: usize,
    waiting: usize,
    closed: bool,
}

#[derive(Debug)]
struct Shelf {
    ready: VecDeque<Stocked>,
    filling: usize,
    asked: Instant,
    warmed: bool,
    /// Why the last refill failed. There is no other until this is cleared.
    failure: Option<Error>,
}

#[derive(Debug)]
struct Stocked {
    sandbox: Sandbox,
    made: Instant,
    /// Its maker. Another backend on the same daemon may confine more, so none of the stock outlives a swap.
    backend: Arc<dyn Swappable>,
}

/// One unit of the limit on live sandboxes.
#[derive(Debug)]
struct Place {
    pool: Weak<Shared>,
    leaving: bool,
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.update(|state| {
                state.live -= 1;
                state.leaving -= usize::from(self.leaving);
            });
        }
    }
}

/// A sandbox from a [`Pool`]. Dropping it destroys the sandbox in the background, for every clone of its handle.
#[derive(Debug)]
pub struct Pooled {
    sandbox: Sandbox,
    place: Option<Place>,
    runtime: Handle,
}

impl Deref for Pooled {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut place = self.place.take();
        if let Some(place) = &mut place
            && let Some(pool) = place.pool.upgrade()
        {
            lock(&pool.state).leaving += 1;
            place.leaving = true;
        }
        let sandbox = self.sandbox.clone();
        self.runtime.spawn(async move {
            sandbox.discard().await;
            drop(place);
        });
    }
}

enum Claim {
    Ready(Pooled),
    Room(Place),
}

impl Pool {
    /// An empty pool. It begins to stock a spec when that is first asked for or warmed.
    pub fn new(runner: Runner, config: PoolConfig) -> Result<Self> {
        if config.max_live == 0 || config.ready > config.max_live || config.max_age.is_zero() {
            return Err(Error::invalid(
                "a pool's `max_live` must be at least 1 and no less than `ready` (2 unless set), and its `max_age` not zero",
            ));
        }
        let (state, queue, changed) = Default::default();
        Ok(Self(Arc::new(Shared { runner, config, state, queue, changed, tender: Once::new() })))
    }

    /// Keeps `spec` in stock from now on, and waits until the stock is full or the limit is reached.
    pub async fn warm(&self, spec: SandboxSpec) -> Result<()> {
        let this = &self.0;
        this.admit(&spec)?;
        this.update(|state| {
            let shelf = state.shelf(&spec);
            (shelf.warmed, shelf.failure) = (true, None);
        });
        this.until(|state| {
            let (full, closed_now) = (state.live >= this.config.max_live, state.closed);
            let shelf = state.shelf(&spec);
            if closed_now {
                Some(Err(closed()))
            } else if let Some(error) = shelf.failure.clone() {
                shelf.warmed = false;
                Some(Err(error))
            } else {
                (shelf.filling == 0 && (full || shelf.ready.len() >= this.config.ready)).then_some(Ok(()))
            }
        })
        .await
    }

    /// Returns a sandbox that nobody has used: from the stock, else made now. At the limit, callers queue in order.
    pub async fn take(&self, spec: SandboxSpec) -> Result<Pooled> {
        let (this, asked) = (&self.0, Instant::now());
        this.admit(&spec)?;
        loop {
            let claim = timeout(this.config.wait.saturating_sub(asked.elapsed()), this.claim(&spec)).await;
            match claim.map_err(|_| this.busy())?? {
                Claim::Ready(pooled) if is_alive(&pooled).await => return Ok(pooled),
                Claim::Ready(_dead) => {}
                Claim::Room(place) => {
                    let runner = this.runner.clone();
                    let made = async move { Ok(Pooled::new(runner.create(spec).await?, place)) };
                    return finish_even_if_dropped(made).await;
                }
            }
        }
    }

    /// Runs one command in a sandbox that nobody has used, and returns without waiting for its removal.
    pub async fn run(&self, spec: SandboxSpec, command: Command) -> Result<Output> {
        self.take(spec).await?.exec(command).await
    }

    /// What the pool holds now.
    pub fn status(&self) -> PoolStatus {
        let state = lock(&self.0.state);
        let ready = state.shelves.values().map(|shelf| shelf.ready.len()).sum();
        PoolStatus { ready, live: state.live, waiting: state.waiting }
    }

    /// Refuses further callers, and waits until the stock and every sandbox that has been dropped are gone.
    pub async fn close(&self) {
        self.0.update(|state| state.closed = true);
        self.0.until(|state| (state.leaving == 0 && state.refills() == 0).then_some(())).await;
    }
}

impl Pooled {
    fn new(sandbox: Sandbox, place: Place) -> Self {
        Self { sandbox, place: Some(place), runtime: Handle::current() }
    }
}

impl State {
    fn shelf(&mut self, spec: &SandboxSpec) -> &mut Shelf {
        let asked = Instant::now();
        let empty = || Shelf { ready: VecDeque::new(), filling: 0, asked, warmed: false, failure: None };
        let shelf = self.shelves.entry(spec.clone()).or_insert_with(empty);
        shelf.asked = asked;
        shelf
    }

    fn refills(&self) -> usize {
        self.shelves.values().map(|shelf| shelf.filling).sum()
    }
}

impl Shared {
    fn admit(self: &Arc<Self>, spec: &SandboxSpec) -> Result<()> {
        if spec.details().detached {
            return Err(Error::invalid("a pooled sandbox cannot be detached; use `Sessions` to keep one"));
        }
        self.tender.call_once(|| {
            let pool = Arc::downgrade(self);
            tokio::spawn(async move {
                loop {
                    sleep(TEND_INTERVAL).await;
                    let Some(pool) = pool.upgrade() else { break };
                    pool.update(|state| state.shelves.values_mut().for_each(|shelf| shelf.failure = None));
                }
            });
        });
        // The installation's switches hold for a sandbox that was made before they were thrown.
        self.runner.admit(&*self.runner.backend(), spec.clone()).map(drop)
    }

    async fn claim(self: &Arc<Self>, spec: &SandboxSpec) -> Result<Claim> {
        struct Waiting<'a>(&'a Arc<Shared>);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.update(|state| state.waiting -= 1);
            }
        }
        self.update(|state| state.waiting += 1);
        let _waiting = Waiting(self);
        let _first_in_line = self.queue.lock().await;
        self.until(|state| {
            if state.closed {
                return Some(Err(closed()));
            }
            if let Some(stocked) = state.shelf(spec).ready.pop_front() {
                return Some(Ok(Claim::Ready(Pooled::new(stocked.sandbox, self.place()))));
            }
            if state.live < self.config.max_live {
                state.live += 1;
                return Some(Ok(Claim::Room(self.place())));
            }
            // The stock of other specs must not keep a caller waiting.
            if state.leaving == 0
                && let Some(shelf) = state.shelves.values_mut().filter(|s| !s.ready.is_empty()).min_by_key(|s| s.asked)
            {
                let evicted = shelf.ready.pop_front();
                self.remove(state, evicted);
            }
            None
        })
        .await
    }

    async fn until<T>(&self, mut outcome: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(outcome) = outcome(&mut lock(&self.state)) {
                return outcome;
            }
            changed.await;
        }
    }

    /// Changes the state, brings the stock in line with it, and wakes whoever waits.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if Handle::try_current().is_ok() {
            self.clear_out(&mut state);
            self.refill(&mut state);
        }
        drop(state);
        self.changed.notify_waiters();
    }

    fn clear_out(self: &Arc<Self>, state: &mut State) {
        let (backend, closed, mut stale) = (self.runner.backend(), state.closed, Vec::new());
        state.shelves.retain(|spec, shelf| {
            let unwanted = closed || (!shelf.warmed && shelf.asked.elapsed() >= self.config.max_age);
            // A caller is owed most of the lifetime that its spec names.
            let max_age = self.config.max_age.min(spec.details().max_lifetime / 10);
            let is_stale = |each: &mut Stocked| {
                unwanted || each.made.elapsed() >= max_age || !Arc::ptr_eq(&each.backend, &backend)
            };
            stale.extend(std::iter::from_fn(|| shelf.ready.pop_front_if(is_stale)));
            !unwanted || shelf.filling > 0
        });
        self.remove(state, stale);
    }

    fn remove(self: &Arc<Self>, state: &mut State, stock: impl IntoIterator<Item = Stocked>) {
        for stocked in stock {
            state.leaving += 1;
            let pool = Arc::downgrade(self);
            tokio::spawn(async move {
                // Made inside the task: a runtime that is shutting down drops the task here, under our lock.
                let _place = Place { pool, leaving: true };
                stocked.sandbox.discard().await;
            });
        }
    }

    fn refill(self: &Arc<Self>, state: &mut State) {
        if state.closed || state.waiting > 0 {
            return;
        }
        let mut room = (self.config.max_live - state.live).min(MOST_REFILLS - state.refills());
        for (spec, shelf) in state.shelves.iter_mut().filter(|(_, shelf)| shelf.failure.is_none()) {
            while room > 0 && shelf.ready.len() + shelf.filling < self.config.ready {
                (room, shelf.filling, state.live) = (room - 1, shelf.filling + 1, state.live + 1);
                let delay = if shelf.ready.is_empty() { Duration::ZERO } else { REFILL_DELAY };
                tokio::spawn(fill(Arc::downgrade(self), self.runner.clone(), spec.clone(), delay));
            }
        }
    }

    fn place(self: &Arc<Self>) -> Place {
        Place { pool: Arc::downgrade(self), leaving: false }
    }

    fn busy(&self) -> Error {
        let (limit, wait) = (self.config.max_live, humantime::format_duration(self.config.wait));
        let message =
            format!("all {limit} of the pool's sandboxes stayed in use for {wait}; retry, or raise `max_live`");
        Error::new(ErrorKind::Busy, message)
    }
}

async fn fill(pool: Weak<Shared>, runner: Runner, spec: SandboxSpec, delay: Duration) {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let backend = runner.backend();
    let outcome = runner.create(spec.clone()).await;
    if let Ok(sandbox) = &outcome
        && sandbox.info().image.is_some()
        && sandbox.capabilities().contains(Capability::Guest)
    {
        // A container's first program reads the shell and the C library through a cold file system, which
        // costs several times a command. An image without a shell is stocked all the same.
        sandbox.exec(Command::new(["sh", "-c", ":"]).timeout(PROBE_LIMIT)).await.ok();
    }
    let Some(pool) = pool.upgrade() else { return };
    pool.update(|state| {
        let Some(shelf) = state.shelves.get_mut(&spec) else { return };
        shelf.filling -= 1;
        match outcome {
            Ok(sandbox) => shelf.ready.push_back(Stocked { sandbox, made: Instant::now(), backend }),
            Err(error) => {
                tracing::warn!("cannot refill the pool: {error:#}");
                shelf.failure = Some(error);
                state.live -= 1;
            }
        }
    });
}

async fn is_alive(sandbox: &Sandbox) -> bool {
    matches!(timeout(PROBE_LIMIT, sandbox.keep_alive()).await, Ok(Ok(())))
}

fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the pool has been closed; make another")
}
