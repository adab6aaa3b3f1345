//! The signals that ask this process to stop.

use sandbox_runner::{Error, Result, Signal};
#[cfg(unix)]
use tokio::signal::unix::{self, SignalKind};

/// While this exists the signals are caught, so that the process can remove its sandboxes before it goes.
#[derive(Debug)]
pub(crate) struct Signals {
    #[cfg(unix)]
    streams: Vec<(unix::Signal, Signal)>,
    #[cfg(windows)]
    ctrl_c: tokio::signal::windows::CtrlC,
}

#[cfg(unix)]
impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        let kinds = [
            (SignalKind::interrupt(), Signal::Interrupt),
            (SignalKind::terminate(), Signal::Terminate),
            (SignalKind::hangup(), Signal::Hangup),
        ];
        // Catching a signal would undo `nohup`, which starts us with it ignored. Only Linux can tell in safe code.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let under_nohup = mask.is_some_and(|mask| mask & 1 != 0);
        let streams = (kinds.into_iter().filter(|(_, signal)| !(under_nohup && *signal == Signal::Hangup)))
            .map(|(kind, signal)| Ok((unix::signal(kind)?, signal)))
            .collect::<std::io::Result<_>>();
        Ok(Self { streams: streams.map_err(|error| Error::io("cannot catch signals", error))? })
    }

    pub(crate) async fn next(&mut self) -> Signal {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            let arrived = self
                .streams
                .iter_mut()
                .find_map(|(stream, signal)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[cfg(windows)]
impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c().map_err(|error| Error::io("cannot catch Ctrl-C", error))? })
    }

    pub(crate) async fn next(&mut self) -> Signal {
        self.ctrl_c.recv().await;
        Signal::Interrupt
    }
}
