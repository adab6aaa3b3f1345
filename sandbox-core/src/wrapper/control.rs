//! Input, signals and stopping.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{sync::watch, time::Instant};

use super::{Input, Order, Transport, report::Started};
use crate::{
    Error, ErrorKind, Result, Signal, TerminalSize,
    backend::Control,
    util::{random_hex, sha256_hex},
};

// What `obey` returns.
const DONE: i32 = 0;
const NOTHING_THERE: i32 = 3;
const SURVIVORS: i32 = 4;
/// An order that needs a process of its own can fail to start one, or be killed by the command.
const ATTEMPTS: u32 = 5;
const KEY_FORMAT: &str = "1";

/// Nine digits of a hexadecimal number. Two such make a mark, which fits a 64-bit resource limit.
fn nine_digits(hex: &str) -> String {
    let number = u64::from_str_radix(&hex[..16], 16).unwrap_or_default();
    (100_000_000 + number % 900_000_000).to_string()
}

pub(super) fn scope_of(sandbox: &str) -> String {
    nine_digits(&sha256_hex(sandbox))
}

pub(super) fn new_mark(scope: &str) -> String {
    format!("{scope}{}", nine_digits(&random_hex(8)))
}

/// What finds one command's reports and processes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub token: String,
    pub mark: String,
    pub started: Started,
}

impl Identity {
    fn words(&self) -> String {
        let Started { leader, wrapper, since, marked_by_limit } = self.started;
        format!("{} {leader} {wrapper} {since} {}", self.mark, if marked_by_limit { "limit" } else { "variable" })
    }

    fn key(&self, transport_key: &str) -> String {
        format!("{KEY_FORMAT}.{}.{}.{transport_key}", self.token, self.words().replace(' ', "."))
    }

    /// The reverse of [`key`](Self::key), for a command of the sandbox whose marks start with `scope`.
    pub(super) fn from_key<'a>(key: &'a str, scope: &str) -> Option<(Self, &'a str)> {
        let [KEY_FORMAT, token, mark, leader, wrapper, since, kind, rest] = key.splitn(8, '.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let started = Started {
            leader: leader.parse().ok()?,
            wrapper: wrapper.parse().ok()?,
            since: since.parse().ok()?,
            marked_by_limit: kind == "limit",
        };
        let is_mark = mark.len() == 18 && mark.starts_with(scope) && mark.bytes().all(|byte| byte.is_ascii_digit());
        is_mark.then(|| (Self { token: token.into(), mark: mark.into(), started }, rest))
    }
}

/// Whether the order found something to act on.
async fn obey(transport: &dyn Transport, order: Order) -> Result<bool> {
    let mut status = SURVIVORS;
    for attempt in 1..=ATTEMPTS {
        status = transport.obey(order.clone()).await.map_err(Error::after_start)?;
        match status {
            DONE => return Ok(true),
            NOTHING_THERE => return Ok(false),
            SURVIVORS => break,
            _ => tokio::time::sleep(Duration::from_millis(50) * attempt).await,
        }
    }
    let cause = match status {
        SURVIVORS => "some of the command's processes outlived SIGKILL".to_owned(),
        _ => format!("the shell that signals the command's processes failed with status {status}"),
    };
    Err(Error::new(ErrorKind::Lost, format!("{cause}, so they may still run; destroy the sandbox")))
}

pub(super) async fn kill(transport: &dyn Transport, order: Order) -> Result<()> {
    obey(transport, order).await.map(drop)
}

/// One started command.
pub(super) struct Handle {
    transport: Arc<dyn Transport>,
    input: Arc<dyn Input>,
    identity: Identity,
    /// The command's end has been read, or will never be.
    pub ended: watch::Sender<bool>,
    /// A call of `stop` has returned, so the end must come soon.
    pub stopped: watch::Sender<bool>,
}

impl Handle {
    pub(super) fn new(transport: Arc<dyn Transport>, input: Arc<dyn Input>, identity: Identity) -> Self {
        Self { transport, input, identity, ended: watch::Sender::new(false), stopped: watch::Sender::new(false) }
    }

    pub(super) async fn order(&self, verb: &str) -> Result<bool> {
        obey(&*self.transport, Order::new(format!("{verb} {}", self.identity.words()))).await
    }

    /// Input is dropped once the command has ended, even if a background job holds the pipe and never reads.
    async fn while_running(&self, action: impl Future<Output = Result<()>>) -> Result<()> {
        let mut ended = self.ended.subscribe();
        tokio::select! {
            biased;
            _ = ended.wait_for(|ended| *ended) => Ok(()),
            result = action => result,
        }
    }

    async fn end_tree(&self, grace: Duration) -> Result<bool> {
        if !self.order("terminate").await? {
            return Ok(false);
        }
        let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
        while began.elapsed() < grace && self.order("look").await? {
            tokio::time::sleep(pause.min(grace.saturating_sub(began.elapsed()))).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
        // Also after a look that found nothing, because a process that forks and exits can slip past one.
        self.order("kill").await.map(|_| true)
    }
}

#[async_trait]
impl Control for Handle {
    async fn write(&self, data: Bytes) -> Result<()> {
        self.while_running(self.input.write(data)).await
    }

    async fn close_stdin(&self) -> Result<()> {
        self.while_running(self.input.close()).await
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        let order = Order::new(format!("signal {} {}", self.identity.words(), signal.name()));
        self.while_running(async { obey(&*self.transport, order).await.map(drop) }).await
    }

    async fn stop(&self, grace: Duration) -> Result<bool> {
        let result = self.end_tree(grace).await;
        self.stopped.send_replace(true);
        result
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.while_running(self.input.resize(size)).await
    }

    fn reattach_key(&self) -> Option<String> {
        Some(self.identity.key(&self.input.reattach_key()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_works_only_in_its_own_sandbox_and_carries_no_shell_text() {
        let scope = scope_of("one");
        let started = Started { leader: 9, wrapper: 8, since: 7, marked_by_limit: true };
        let identity = Identity { token: "ab".into(), mark: new_mark(&scope), started };
        let key = identity.key("pid.8");
        assert_eq!(Identity::from_key(&key, &scope_of("two")), None);
        assert_eq!(Identity::from_key(&key.replace(&identity.mark, &scope), &scope), None);
        assert_eq!(Identity::from_key(&key.replace(".9.", ".-1."), &scope), None);
        assert_eq!(Identity::from_key(&key, &scope), Some((identity, "pid.8")));
    }
}
