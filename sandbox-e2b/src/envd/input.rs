//! A process's input. Each piece is a request of its own, and only one may be under way, or they lose their order.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use base64::prelude::*;
use bytes::Bytes;
use futures::{StreamExt, stream};
use sandbox_core::{
    Error, Result, TerminalSize,
    wrapper::{Channel, Input},
};
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Envd, PORT, pty,
    stream::{Events, lost, undelivered},
};
use crate::{http::Repeat, instance::Task};

/// Pieces that queue during one round trip share the next, which makes up to 4 MiB a request.
const QUEUE: usize = 16;
/// A write of this size is taken for part of a bulk transfer, and returns once it is queued.
const BULK: usize = 32 << 10;

/// Bytes, and who waits for their delivery.
type Piece = (Bytes, Option<oneshot::Sender<()>>);

#[derive(Clone)]
struct Target {
    envd: Envd,
    pid: u32,
    terminal: bool,
}

struct Writer {
    target: Target,
    /// Most commands take no input, so this starts with the first write.
    queue: OnceLock<(mpsc::Sender<Piece>, Task)>,
    failure: watch::Sender<Option<Error>>,
}

pub(super) fn channel(envd: &Envd, pid: u32, terminal: bool, events: Events) -> Channel {
    let (failure, failed) = watch::channel(None);
    // A command that lacks part of its input may wait for it for ever, so its reader is told too.
    let events = stream::try_unfold((events.into_stream().boxed(), failed), |(mut events, mut failed)| async {
        let event = tokio::select! {
            biased;
            event = events.next() => event.transpose()?,
            Some(error) = async { failed.wait_for(Option::is_some).await.ok()?.clone() } => return Err(error),
        };
        Ok(event.map(|event| (event, (events, failed))))
    });
    let target = Target { envd: envd.clone(), pid, terminal };
    Channel { events: events.boxed(), input: Arc::new(Writer { target, queue: OnceLock::new(), failure }) }
}

impl Target {
    /// `fields` is JSON text, as megabytes of base64 need no second pass.
    async fn call(&self, method: &str, fields: &str, repeat: Repeat) -> Result<()> {
        let Self { envd, pid, .. } = self;
        let body = format!(r#"{{"process":{{"pid":{pid}}}{fields}}}"#);
        let request = envd.rpc(method, &envd.user).header("content-type", "application/json").body(body);
        // SendInput waits while the pipe is full. If the sandbox has gone silent, its stream says so.
        let limit = (repeat == Repeat::Safe).then_some(envd.cluster.config.request_timeout);
        let response = envd.http.send(request, repeat, limit).await.map_err(undelivered)?;
        let reply = envd.http.read(response).await.map_err(undelivered)?;
        match reply.field("code").as_str() {
            _ if reply.is_success() && !reply.is_page() => Ok(()),
            // The process has gone, or has closed its input.
            Some("not_found") => Ok(()),
            Some("internal" | "unknown") if reply.message().starts_with("error ") => Ok(()),
            _ => Err(envd.refusal(PORT, &reply).await),
        }
    }

    async fn deliver(self, mut queue: mpsc::Receiver<Piece>, failure: watch::Sender<Option<Error>>) {
        let mut pieces = Vec::new();
        while queue.recv_many(&mut pieces, QUEUE).await > 0 {
            let bytes = pieces.iter().map(|(bytes, _)| &bytes[..]).collect::<Vec<_>>().concat();
            let name = if self.terminal { "pty" } else { "stdin" };
            let fields = format!(r#","input":{{"{name}":"{}"}}"#, BASE64_STANDARD.encode(&bytes));
            if !bytes.is_empty()
                && let Err(error) = self.call("SendInput", &fields, Repeat::Never).await
            {
                failure.send_replace(Some(error.after_start()));
                return;
            }
            for delivered in pieces.drain(..).filter_map(|(_, delivered)| delivered) {
                let _ = delivered.send(());
            }
        }
    }
}

#[async_trait]
impl Input for Writer {
    async fn write(&self, data: Bytes) -> Result<()> {
        let (queue, _) = self.queue.get_or_init(|| {
            let (sender, receiver) = mpsc::channel(QUEUE);
            (sender, Task::spawn(self.target.clone().deliver(receiver, self.failure.clone())))
        });
        let (delivered, delivery) = oneshot::channel();
        let waits = data.len() < BULK;
        if queue.send((data, waits.then_some(delivered))).await.is_ok() && (!waits || delivery.await.is_ok()) {
            return Ok(());
        }
        Err(self.failure.borrow().clone().unwrap_or_else(|| lost("the input was not delivered")))
    }

    async fn close(&self) -> Result<()> {
        if self.queue.get().is_some() {
            self.write(Bytes::new()).await?;
        }
        self.target.call("CloseStdin", "", Repeat::Safe).await
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.target.call("Update", &format!(r#","pty":{}"#, pty(size)), Repeat::Safe).await
    }

    fn reattach_key(&self) -> Option<String> {
        self.target.terminal.then(|| self.target.pid.to_string())
    }
}
