//! The client as a sandbox's instance.

use std::time::Duration;

use async_trait::async_trait;
use sandbox_core::backend::{ByteStream, Env, Instance, Ports, RawProcess, SpawnRequest, Upload};
use sandbox_core::{Entry, Error, ErrorKind, Metadata, Network, PortStream, Result};

use super::errors::failed;
use super::files::Job;
use super::slot::{Arrival, Last};
use super::socket::Socket;
use super::{Client, process};
use crate::wire::{FileOp, Message};

impl Client {
    async fn job(&self, path: &str, op: FileOp<'_>) -> Result<Job> {
        Job::start(&self.connection().await?, path, op)
    }

    async fn ask(&self, message: Message<'_>) -> Result<()> {
        let channel = self.connection().await?.request(&[message])?;
        match channel.answer().await? {
            Last::Done => Ok(()),
            _ => Err(channel.unexpected()),
        }
    }
}

#[async_trait]
impl Instance for Client {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let session = self.session().await?;
        let proxy = self.0.egress.as_ref().map(|egress| &egress.proxy);
        let variables = proxy.map(|proxy| proxy.environment(&format!("http://127.0.0.1:{}", session.proxy_port)));
        let proxy_env: Env = variables.into_iter().flatten().collect();
        let denied = proxy.map(|proxy| proxy.watch_denied());
        process::spawn(&session.connection, &request, [&proxy_env, &self.0.config.env], denied).await
    }

    async fn read(&self, path: &str) -> Result<ByteStream> {
        self.job(path, FileOp::Read).await?.download().await
    }

    async fn write(&self, path: &str, upload: Upload) -> Result<()> {
        Job::upload(&self.connection().await?, path, FileOp::Write, upload).await
    }

    async fn stat(&self, path: &str) -> Result<Metadata> {
        self.job(path, FileOp::Stat).await?.stat().await
    }

    async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        self.job(path, FileOp::List).await?.list().await
    }

    async fn mkdir(&self, path: &str) -> Result<()> {
        self.job(path, FileOp::MakeDir).await?.finish().await
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.job(path, FileOp::Remove).await?.finish().await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.job(from, FileOp::Rename { to: to.as_bytes() }).await?.finish().await
    }

    async fn pack(&self, folder: &str) -> Result<ByteStream> {
        self.job(folder, FileOp::Pack).await?.download().await
    }

    async fn unpack(&self, folder: &str, archive: Upload) -> Result<()> {
        Job::upload(&self.connection().await?, folder, FileOp::Unpack, archive).await
    }

    async fn keep_alive(&self) -> Result<()> {
        self.ask(Message::Ping).await
    }

    async fn set_network(&self, network: &Network) -> Result<()> {
        let rules = match network {
            Network::None => &[][..],
            Network::Allow(rules) if rules.len() <= Network::MAX_RULES => rules,
            _ => return Err(Error::invalid("a live sandbox's network can only be closed, or set to an allow-list")),
        };
        match &self.0.egress {
            Some(egress) => self.ask(Message::Policy { text: egress.replace(rules).as_bytes() }).await,
            None if rules.is_empty() && self.0.config.network == Network::None => Ok(()),
            None => Err(Error::new(
                ErrorKind::Unsupported,
                "this sandbox has no allow-list to change; make it with one, which may be empty",
            )),
        }
    }

    async fn stop_all(&self) -> Result<()> {
        process::stop(&self.connection().await?, None, Duration::ZERO).await.map(drop)
    }

    async fn close(&self) {
        Client::close(self).await;
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self)
    }
}

#[async_trait]
impl Ports for Client {
    async fn open(&self, port: u16) -> Result<PortStream> {
        let channel = self.connection().await?.request(&[Message::Connect { port }])?;
        match channel.receive().await? {
            Arrival::Started => Ok(PortStream::new(Socket::new(channel))),
            Arrival::Last(Last::Failed { step, errno, .. }) => {
                Err(failed(&format!("connect to port {port} in the sandbox"), &step, errno, ""))
            }
            _ => Err(channel.unexpected()),
        }
    }
}
