//! The backend on a system that has none of its mechanisms. No value of it can exist.

use async_trait::async_trait;
use sandbox_core::backend::{Attached, Swappable};
use sandbox_core::{Capabilities, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo, SandboxSpec};

use crate::{HostConfig, Mechanism};

/// Runs commands on this machine. On this system it is unavailable.
#[derive(Clone, Debug)]
pub struct HostBackend(std::convert::Infallible);

impl HostBackend {
    /// Fails with [`ErrorKind::Unavailable`].
    pub async fn detect() -> Result<Self> {
        Self::new(HostConfig::new()).await
    }

    /// Fails with [`ErrorKind::Unavailable`].
    pub async fn new(_config: HostConfig) -> Result<Self> {
        let system = std::env::consts::OS;
        let message = format!("the host backend cannot confine commands on {system}; use Docker, or run inside WSL 2");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// What confines this backend's commands.
    pub fn mechanism(&self) -> Mechanism {
        match self.0 {}
    }
}

#[async_trait]
impl Swappable for HostBackend {
    fn name(&self) -> &str {
        crate::NAME
    }

    fn capabilities(&self) -> Capabilities {
        match self.0 {}
    }

    async fn create(&self, _spec: &SandboxSpec) -> Result<Attached> {
        match self.0 {}
    }

    async fn connect(&self, _id: &SandboxId) -> Result<Attached> {
        match self.0 {}
    }

    async fn list(&self, _filter: &Filter) -> Result<Vec<SandboxInfo>> {
        match self.0 {}
    }

    async fn destroy(&self, _id: &SandboxId) -> Result<()> {
        match self.0 {}
    }
}
