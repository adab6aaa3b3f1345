//! The task that stops a command at its deadline or on request, whether or not anyone reads its output.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{Error, ErrorKind, Result, Sandbox, backend::Control, util::pieces};

/// Between TERM and KILL.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// How long a backend may take to confirm a stop, and then to report the end.
pub(super) const PATIENCE: Duration = Duration::from_mins(1);

/// What ended a command.
#[derive(Clone, Copy, Debug)]
pub(crate) enum EndedBy {
    /// Nothing of ours: a stop that came late changes nothing.
    Itself,
    Kill,
    Deadline,
}

#[derive(Clone, Debug)]
enum Phase {
    Running,
    Stopping,
    /// The tree is gone, and what ended it; or why that is not known.
    Settled(Result<EndedBy>),
}

/// What a [`Process`](super::Process), its handles and its watchdog share.
pub(super) struct Watched {
    pub(super) control: Arc<dyn Control>,
    phase: watch::Sender<Phase>,
}

impl Watched {
    /// Starts the watchdog. It holds the sandbox, so that a stop still has a connection to go through.
    pub(super) fn start(
        sandbox: Sandbox,
        control: Arc<dyn Control>,
        deadline: Option<Duration>,
        input: Option<Bytes>,
        close_input: bool,
    ) -> Arc<Self> {
        let watched = Arc::new(Self { control, phase: watch::Sender::new(Phase::Running) });
        let this = watched.clone();
        tokio::spawn(async move {
            let mut phase = this.phase.subscribe();
            let cause = tokio::select! {
                biased;
                _ = phase.wait_for(|phase| !matches!(phase, Phase::Running)) => Ok(EndedBy::Kill),
                () = expiry(deadline) => Ok(EndedBy::Deadline),
                error = this.feed(input, close_input) => Err(error),
            };
            this.request_stop();
            if matches!(*phase.borrow(), Phase::Stopping) {
                let stopped = timeout(PATIENCE, this.control.stop(GRACE)).await.unwrap_or_else(|_| Err(silent()));
                let verdict = cause.and_then(|cause| Ok(if stopped? { cause } else { EndedBy::Itself }));
                this.phase.send_replace(Phase::Settled(verdict.map_err(Error::after_start)));
            }
            drop(sandbox);
        });
        watched
    }

    /// Returns only on failure, as a command that lacks part of its input must not run on.
    async fn feed(&self, input: Option<Bytes>, close: bool) -> Error {
        let Some(input) = input else { return pending().await };
        let fed = async {
            self.write(input).await?;
            if close { self.control.close_stdin().await } else { Ok(()) }
        };
        match fed.await {
            Ok(()) => pending().await,
            Err(error) => error,
        }
    }

    pub(super) async fn write(&self, data: Bytes) -> Result<()> {
        for piece in pieces(data) {
            self.control.write(piece).await?;
        }
        Ok(())
    }

    pub(super) fn request_stop(&self) {
        self.leave_running(Phase::Stopping);
    }

    /// Sends the watchdog home, unless a stop is under way.
    pub(super) fn dismiss(&self) {
        self.leave_running(Phase::Settled(Ok(EndedBy::Itself)));
    }

    fn leave_running(&self, next: Phase) {
        self.phase.send_if_modified(|phase| {
            let running = matches!(phase, Phase::Running);
            if running {
                *phase = next;
            }
            running
        });
    }

    /// Waits until the command has ended or been stopped, and says which.
    pub(super) async fn settled(&self) -> Result<EndedBy> {
        let mut phase = self.phase.subscribe();
        loop {
            if let Phase::Settled(verdict) = &*phase.borrow_and_update() {
                return verdict.clone();
            }
            // The watchdog was dropped with its runtime if nothing ever changes, and then so is this future.
            phase.changed().await.map_err(|_| silent())?;
        }
    }
}

async fn expiry(deadline: Option<Duration>) {
    match deadline {
        Some(deadline) => sleep(deadline).await,
        None => pending().await,
    }
}

pub(super) fn silent() -> Error {
    Error::new(
        ErrorKind::Lost,
        "the sandbox did not confirm the command's end, so its outcome is unknown; destroy the sandbox and make another",
    )
}
