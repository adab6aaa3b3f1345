//! The held stream to a guest: one exec of its relay, over a WebSocket.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::{Sink, SinkExt, StreamExt, future};
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::AttachParams;
use kube::core::{Request, Status};
use sandbox_core::{Error, ErrorKind, Result};
use sandbox_guest::{Launch, Transport};
use tokio::io::{AsyncReadExt, DuplexStream};

use crate::cluster::{Cluster, call};
use crate::job::{RELAY, guest_command};
use crate::trouble::{gone, printable};

// The first byte of each message names its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STATUS: u8 = 3;

const BUFFER: usize = 64 << 10;
/// Load balancers drop a connection that is quiet for a minute, and often tell neither end.
const QUIET_LIMIT: Duration = Duration::from_secs(20);

pub(crate) async fn dial(cluster: &Cluster, pod: &str) -> Result<Transport> {
    let how = AttachParams::default().container(RELAY).stdin(true).stdout(true).stderr(false);
    let request = Request::new(Pod::url_path(&(), Some(&cluster.namespace)))
        .exec(pod, guest_command(Launch::relay_arguments()), &how)
        .map_err(|error| Error::invalid(format!("cannot address the Pod {pod}")).with_source(error))?;
    let connection = call("open a stream to the sandbox", cluster.streams.connect(request)).await;
    // The API server answers 404 for a Pod that has gone, and 400 for one that has finished.
    let connection = connection.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::InvalidInput => gone().with_source(error),
        _ => error,
    })?;
    let (sink, messages) = connection.into_stream().split();
    let (writer, written) = tokio::io::duplex(BUFFER);
    tokio::spawn(send(written, sink));
    let output = messages.filter_map(|message| {
        future::ready(match message {
            Ok(message) if message.is_binary() => output_of(message.into_data()),
            Ok(_) => None,
            Err(error) => Some(Err(io::Error::other(error))),
        })
    });
    Ok(Transport::from_stream(output, writer))
}

/// The guest's bytes in a message, or the reason why the exec failed.
fn output_of(message: Bytes) -> Option<io::Result<Bytes>> {
    match *message.first()? {
        STDOUT if message.len() > 1 => Some(Ok(message.slice(1..))),
        STATUS if message.len() > 1 => {
            let reason = serde_json::from_slice::<Status>(&message[1..]).map(|status| status.message);
            let text = format!("the relay ended: {}", printable(&reason.unwrap_or_default()));
            Some(Err(io::Error::new(io::ErrorKind::UnexpectedEof, text)))
        }
        _ => None,
    }
}

/// Runs until the guest's client closes or drops its half.
async fn send<M: From<Vec<u8>>>(mut written: DuplexStream, mut sink: impl Sink<M> + Unpin) {
    let mut buffer = vec![STDIN; 1 + BUFFER];
    loop {
        let length = match tokio::time::timeout(QUIET_LIMIT, written.read(&mut buffer[1..])).await {
            Ok(Ok(0) | Err(_)) => break,
            Ok(Ok(length)) => length,
            // A message with no bytes keeps every hop open, and never reaches the guest.
            Err(_) => 0,
        };
        let sending = sink.send(buffer[..=length].to_vec().into());
        // A connection that takes nothing for so long is dead, and would otherwise keep this task for good.
        if !matches!(tokio::time::timeout(QUIET_LIMIT * 6, sending).await, Ok(Ok(()))) {
            return;
        }
    }
    let _ = tokio::time::timeout(QUIET_LIMIT, sink.close()).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stdout_is_the_guests_and_a_status_ends_the_stream() {
        let read =
            |message: &'static [u8]| output_of(message.into()).map(|item| item.map_err(|error| error.to_string()));
        assert_eq!(read(b"\x01hi"), Some(Ok("hi".into())));
        assert_eq!([read(b""), read(b"\x01"), read(b"\x02noise"), read(b"\x03")], [None, None, None, None]);
        assert_eq!(read(b"\x03{\"message\":\"no container\"}"), Some(Err("the relay ended: no container".into())));
    }
}
