//! One sandbox: the guest's client, and the cluster's account of why its stream broke.

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sandbox_core::backend::{ByteStream, Instance, Ports, RawProcess, SpawnRequest, Upload};
use sandbox_core::{Entry, Error, ErrorKind, Metadata, Network, PortStream, Result};
use sandbox_guest::Client;

use crate::cluster::Cluster;
use crate::lifecycle::{Fate, fate};
use crate::trouble::gone;

/// Asks the cluster what has become of one Pod.
#[derive(Clone, Debug)]
pub(crate) struct Witness {
    pub(crate) cluster: Cluster,
    pub(crate) pod: String,
}

impl Witness {
    /// Gives a broken stream its cause. Other errors pass unchanged.
    pub(crate) async fn explain(&self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Lost | ErrorKind::Unavailable) {
            return error;
        }
        match (fate(&self.cluster, &self.pod).await, error.may_have_started()) {
            (Fate::Unknown, _) => error,
            (_, false) => gone().with_source(error),
            (Fate::Violent(cause), true) => cause.after_start(),
            (Fate::Ended, true) => {
                let message = "the sandbox's Pod ended or was deleted in mid-operation, so the outcome is unknown; \
                               create a new sandbox";
                Error::new(ErrorKind::Lost, message).with_source(error)
            }
        }
    }

    async fn watch<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(self.explain(error).await),
        }
    }

    fn follow<T: Send + 'static>(&self, items: BoxStream<'static, Result<T>>) -> BoxStream<'static, Result<T>> {
        let witness = self.clone();
        let explain = move |error| {
            let witness = witness.clone();
            async move { Err(witness.explain(error).await) }
        };
        items.or_else(explain).boxed()
    }
}

#[derive(Debug)]
pub(crate) struct PodInstance {
    pub(crate) client: Client,
    pub(crate) witness: Witness,
}

#[async_trait]
impl Instance for PodInstance {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let process = self.witness.watch(self.client.spawn(request).await).await?;
        Ok(RawProcess::new(self.witness.follow(process.events), process.control))
    }

    async fn read(&self, path: &str) -> Result<ByteStream> {
        Ok(self.witness.follow(self.witness.watch(self.client.read(path).await).await?))
    }

    async fn write(&self, path: &str, upload: Upload) -> Result<()> {
        self.witness.watch(self.client.write(path, upload).await).await
    }

    async fn stat(&self, path: &str) -> Result<Metadata> {
        self.witness.watch(self.client.stat(path).await).await
    }

    async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        self.witness.watch(self.client.list(path).await).await
    }

    async fn mkdir(&self, path: &str) -> Result<()> {
        self.witness.watch(self.client.mkdir(path).await).await
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.witness.watch(self.client.remove(path).await).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.witness.watch(self.client.rename(from, to).await).await
    }

    async fn pack(&self, folder: &str) -> Result<ByteStream> {
        Ok(self.witness.follow(self.witness.watch(self.client.pack(folder).await).await?))
    }

    async fn unpack(&self, folder: &str, archive: Upload) -> Result<()> {
        self.witness.watch(self.client.unpack(folder, archive).await).await
    }

    async fn keep_alive(&self) -> Result<()> {
        // It can be repeated, so a stream that had broken unnoticed gets a second try on a new one.
        match self.client.keep_alive().await {
            Err(error) if error.kind() == ErrorKind::Lost => self.witness.watch(self.client.keep_alive().await).await,
            other => self.witness.watch(other).await,
        }
    }

    async fn set_network(&self, network: &Network) -> Result<()> {
        self.witness.watch(self.client.set_network(network).await).await
    }

    async fn stop_all(&self) -> Result<()> {
        self.witness.watch(self.client.stop_all().await).await
    }

    async fn close(&self) {
        self.client.close().await;
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self)
    }
}

#[async_trait]
impl Ports for PodInstance {
    async fn open(&self, port: u16) -> Result<PortStream> {
        self.witness.watch(self.client.open(port).await).await
    }
}
