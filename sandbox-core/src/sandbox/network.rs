//! A sandbox's network policy and the servers inside it.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Capability, Command, Error, ErrorKind, Network, Result, Sandbox, Size, backend::Ports};

trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

/// A connection to a server inside a sandbox. While it is open, the sandbox is not idle.
pub struct PortStream {
    stream: Pin<Box<dyn Duplex>>,
    sandbox: Option<Sandbox>,
}

impl PortStream {
    /// Wraps a backend's connection.
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self { stream: Box::pin(stream), sandbox: None }
    }

    fn holding(mut self, sandbox: &Sandbox) -> Self {
        self.sandbox = Some(sandbox.clone());
        self
    }
}

impl AsyncRead for PortStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(cx, buffer)
    }
}

impl AsyncWrite for PortStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(cx)
    }
}

impl fmt::Debug for PortStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortStream").field("sandbox", &self.sandbox).finish_non_exhaustive()
    }
}

/// What [`Sandbox::wait_ready`] waits for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Readiness {
    /// Something accepts connections on this port.
    Port(u16),
    /// This command exits with 0.
    Command(Command),
}

impl Sandbox {
    /// Replaces the allow-list of a sandbox that was made with one, and cuts the connections that it no longer admits.
    ///
    /// [`Network::None`] closes it. A live sandbox's network cannot be opened.
    pub async fn set_network(&self, network: Network) -> Result<()> {
        self.check_update(&network)?;
        self.instance()?.set_network(&network).await
    }

    /// Ends the set-up phase: kills every process, and then sets the network.
    ///
    /// Processes can read each other's environment and share the network policy. So install with the network and
    /// a token on that [`Command`], call this, and run the agent with neither. Files stay, whatever was put in them.
    pub async fn lock_down(&self, network: Network) -> Result<()> {
        self.check_update(&network)?;
        self.instance()?.stop_all().await?;
        self.set_network(network).await
    }

    fn check_update(&self, network: &Network) -> Result<()> {
        if *network == Network::Open {
            return Err(Error::invalid("a live sandbox's network cannot be opened; list hosts, or make a new sandbox"));
        }
        network.check()?;
        self.require(Capability::NetworkUpdate)
    }

    /// Connects to a port on the sandbox's loopback. It works with the network closed.
    pub async fn open_port(&self, port: u16) -> Result<PortStream> {
        if port == 0 {
            return Err(Error::invalid("port 0 cannot be connected to; give the one that the server chose"));
        }
        Ok(self.ports(Capability::Ports)?.open(port).await?.holding(self))
    }

    /// The URL at which a remote provider serves a port, or `None` on a backend that has no such URLs.
    pub fn port_url(&self, port: u16) -> Option<String> {
        self.instance().ok()?.ports()?.url(port)
    }

    /// Starts the desktop if need be, and returns a stream of its RFB (VNC) bytes that asks for no password.
    pub async fn open_desktop(&self) -> Result<PortStream> {
        Ok(self.ports(Capability::Desktop)?.desktop().await?.holding(self))
    }

    /// Polls until the sandbox is ready, or fails with [`DeadlineExceeded`](ErrorKind::DeadlineExceeded) and the last
    /// answer.
    pub async fn wait_ready(&self, readiness: Readiness, deadline: Duration) -> Result<()> {
        let mut last = "the first probe had not ended".to_owned();
        let polled = tokio::time::timeout(deadline, async {
            let mut pause = Duration::from_millis(5);
            while let Some(answer) = self.probe(&readiness).await? {
                last = answer;
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(250));
            }
            Ok(())
        });
        polled.await.unwrap_or_else(|_| {
            let message = format!("not ready after {}: {last}", humantime::format_duration(deadline));
            Err(Error::new(ErrorKind::DeadlineExceeded, message))
        })
    }

    /// Why the sandbox is not ready, or `None` if it is.
    async fn probe(&self, readiness: &Readiness) -> Result<Option<String>> {
        match readiness {
            Readiness::Port(port) => match self.open_port(*port).await {
                Err(error) if error.kind() == ErrorKind::PortClosed => Ok(Some(error.to_string())),
                opened => opened.map(|_| None),
            },
            Readiness::Command(command) => {
                let output = self.exec(command.clone().output_limit(Size::kib(1))).await?;
                Ok((!output.success()).then(|| format!("the probe {} {}", output.termination, output.stderr)))
            }
        }
    }

    fn ports(&self, capability: Capability) -> Result<&dyn Ports> {
        self.require(capability)?;
        self.instance()?.ports().ok_or_else(|| capability.refused_by(self.id().backend()))
    }
}
