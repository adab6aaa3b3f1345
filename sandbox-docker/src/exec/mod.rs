//! Commands through the Engine API's exec and the `sh` wrapper, for where no guest fits.
//!
//! The API can neither signal an exec nor start one in a container whose pids are used up. So PID 1 is a shell
//! script, the keeper, that takes orders on its stdin. It also ends the container when its owner or its time is gone.

mod channel;
mod keeper;

use std::sync::Arc;

use async_trait::async_trait;
use sandbox_core::backend::{Env, Instance, RawProcess, SpawnRequest};
use sandbox_core::wrapper::{Channel, Launch, Order, Transport, Wrapper};
use sandbox_core::{Error, ErrorKind, Result};

use self::keeper::Keeper;
pub(crate) use self::keeper::set_first_process;
use crate::daemon::{Daemon, Upgraded};
use crate::folder::User;

/// Where a container sees its own count of out-of-memory kills, under cgroup v2 and v1.
const OOM_COUNTERS: [&str; 2] = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];

/// A sandbox whose PID 1 is the keeper.
#[derive(Debug)]
pub(crate) struct ExecInstance {
    wrapper: Wrapper,
    keeper: Arc<Keeper>,
    /// Not under gVisor, for one.
    pub(crate) counts_oom_kills: bool,
}

impl ExecInstance {
    /// Returns once the keeper has answered. `attached` is the container's stdin and stdout, if they are held already.
    pub(crate) async fn open(
        daemon: Daemon,
        container: &str,
        attached: Option<Upgraded>,
        user: User,
        env: Env,
    ) -> Result<Self> {
        let keeper = Arc::new(Keeper::new(daemon.clone(), container, attached));
        let counts_oom_kills = keeper.ask(&format!("can-read {}", OOM_COUNTERS.join(" "))).await? == 0;
        let engine = Engine { daemon, container: container.to_owned(), user, keeper: keeper.clone() };
        let wrapper = Wrapper::new(Arc::new(engine), container, env).oom_counters(&OOM_COUNTERS).parked();
        Ok(Self { wrapper, keeper, counts_oom_kills })
    }
}

#[async_trait]
impl Instance for ExecInstance {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        self.wrapper.spawn(request).await
    }

    async fn keep_alive(&self) -> Result<()> {
        self.keeper.ask("touch").await.map(drop)
    }

    async fn stop_all(&self) -> Result<()> {
        match self.keeper.ask("kill-all").await? {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::Lost, "some processes outlived SIGKILL; destroy the sandbox")),
        }
    }

    async fn close(&self) {
        self.keeper.close();
    }
}

#[derive(Debug)]
struct Engine {
    daemon: Daemon,
    container: String,
    /// Who commands run as. The container's own user is the keeper's.
    user: User,
    keeper: Arc<Keeper>,
}

#[async_trait]
impl Transport for Engine {
    async fn start(&self, launch: Launch) -> Result<Channel> {
        channel::start(self, launch).await
    }

    async fn obey(&self, order: Order) -> Result<i32> {
        self.keeper.ask(order.as_str()).await
    }
}
