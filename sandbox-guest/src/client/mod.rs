//! Turns a byte stream to a guest into a sandbox's [`Instance`](sandbox_core::backend::Instance).

mod channel;
mod config;
mod connection;
mod decoder;
mod egress;
mod errors;
mod files;
mod instance;
mod outbox;
mod process;
mod slot;
mod socket;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use sandbox_core::backend::Instance;
use sandbox_core::util::lock;
use sandbox_core::{Capability, Error, ErrorKind, Network, Result};
use tokio::time::{sleep, timeout};

pub use self::config::{ClientConfig, Transport};
use self::connection::Connection;
use self::egress::Egress;
use self::errors::{failed, malformed};
use self::files::Job;
use self::slot::Last;
use crate::wire::{About, Field, FileOp, MAGIC, Message, VERSION};

/// What a guest said of itself in the handshake.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The commands' user.
    pub uid: u32,
    /// The commands' group.
    pub gid: u32,
    /// The shell that runs scripts, if the sandbox has one.
    pub shell: Option<String>,
    /// Whether commands report out-of-memory kills.
    pub oom_counter: bool,
    /// What the self-test found not to hold. Unless it is empty, commands may be able to escape a kill or to disable
    /// the guest, and the backend should not use it.
    pub failed_checks: Vec<String>,
}

/// A client of one guest. Clones share the stream, which closes when the last of them and of its requests is dropped.
///
/// ```no_run
/// # async fn attach(stream: tokio::io::DuplexStream) -> sandbox_core::Result<()> {
/// use sandbox_core::backend::Instance;
/// use sandbox_guest::{Client, ClientConfig, Transport};
///
/// let (reader, writer) = tokio::io::split(stream);
/// let client = Client::connect(Transport::new(reader, writer), ClientConfig::new("example")).await?;
/// client.mkdir("/workspace/src").await
/// # }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    config: ClientConfig,
    report: Report,
    egress: Option<Arc<Egress>>,
    session: Mutex<Session>,
    redialling: tokio::sync::Mutex<()>,
    closed: AtomicBool,
}

#[derive(Clone)]
struct Session {
    connection: Arc<Connection>,
    proxy_port: u16,
}

impl Client {
    /// Shakes hands with a guest, in one round trip.
    ///
    /// A stream that ends or stays silent first is [`Unavailable`](ErrorKind::Unavailable), one that is not a
    /// guest's is [`Protocol`](ErrorKind::Protocol), and another wire version is [`Mismatch`](ErrorKind::Mismatch).
    pub async fn connect(transport: Transport, config: ClientConfig) -> Result<Self> {
        let egress =
            if let Network::Allow(rules) = &config.network { Some(Arc::new(Egress::new(rules))) } else { None };
        let (session, report) = shake_hands(transport, &config, &egress).await?;
        let (redialling, closed) = Default::default();
        let inner = Arc::new(Inner { config, report, egress, session: Mutex::new(session), redialling, closed });
        if let Some(every) = inner.config.hold {
            tokio::spawn(hold(Arc::downgrade(&inner), every));
        }
        Ok(Self(inner))
    }

    /// What the guest said of itself.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// What the guest adds to a sandbox's capabilities. Those of isolation are the backend's to claim.
    pub fn capabilities(&self) -> Vec<Capability> {
        use Capability::*;
        let mut capabilities = vec![Guest, Terminal, Ports, TreeKill, SignalReport, UsageReport];
        capabilities.extend(self.0.report.oom_counter.then_some(OomReport));
        if self.0.config.network != Network::Open {
            capabilities.extend([AllowList, NetworkUpdate, DeniedHosts]);
        }
        capabilities
    }

    /// Checks that commands can list and enter a folder, and write in it if `write`.
    pub async fn access(&self, folder: &str, write: bool) -> Result<()> {
        Job::start(&self.connection().await?, folder, FileOp::Access { write })?.finish().await
    }

    /// Whether the present stream has ended.
    pub fn is_lost(&self) -> bool {
        self.current().connection.has_ended()
    }

    /// Makes the guest exit, also a detached one, which ends every process. Returns when its stream has ended.
    pub async fn shutdown(&self) {
        self.0.closed.store(true, SeqCst);
        let connection = self.current().connection;
        connection.0.send(0, &[Message::Shutdown]);
        let _ = timeout(self.0.config.silence_limit, connection.released()).await;
        self.close().await;
    }

    /// Closes the stream for all clones, and returns when both its halves have been dropped.
    pub async fn close(&self) {
        self.0.closed.store(true, SeqCst);
        let connection = self.current().connection;
        connection.close();
        connection.released().await;
    }

    fn current(&self) -> Session {
        lock(&self.0.session).clone()
    }

    /// The present stream, or a new one if that has ended and can be replaced.
    async fn session(&self) -> Result<Session> {
        let Inner { config, egress, redialling, closed, .. } = &*self.0;
        let is_broken = || self.is_lost() && !closed.load(SeqCst);
        if let Some(redial) = config.redial.as_ref().filter(|_| is_broken()) {
            let _only_one = redialling.lock().await;
            if is_broken() {
                let (session, _) = shake_hands(redial().await?, config, egress).await?;
                *lock(&self.0.session) = session;
                if closed.load(SeqCst) {
                    self.current().connection.close();
                }
            }
        }
        Ok(self.current())
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        Ok(self.session().await?.connection)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("backend", &self.0.config.backend).field("lost", &self.is_lost()).finish()
    }
}

async fn shake_hands(
    transport: Transport,
    config: &ClientConfig,
    egress: &Option<Arc<Egress>>,
) -> Result<(Session, Report)> {
    let (connection, driver) = Connection::new(transport, config, egress.clone());
    let exchange = async {
        let hello = connection.request(&[Message::Hello { magic: MAGIC, version: VERSION }])?;
        let listen = egress.as_ref().map(|_| connection.request(&[Message::Listen])).transpose()?;
        // The driver starts only now, so that it knows these channels whenever the answers come.
        tokio::spawn(driver);
        let Last::Welcome(about) = hello.answer().await? else { return Err(hello.unexpected()) };
        let report = report(&About::take(&mut &about[..]).map_err(malformed)?);
        let Some(listen) = listen else { return Ok((0, report)) };
        match listen.answer().await? {
            Last::Listening(port) => Ok((port, report)),
            Last::Failed { step, errno, .. } => Err(failed("open the proxy's port in the sandbox", &step, errno, "")),
            _ => Err(listen.unexpected()),
        }
    };
    let unavailable = |what: &str| {
        let backend = config.backend;
        Error::new(ErrorKind::Unavailable, format!("the guest of the {backend} sandbox {what}; see `sandbox doctor`"))
    };
    match timeout(config.handshake_timeout, exchange).await {
        Ok(Ok((proxy_port, report))) => Ok((Session { connection, proxy_port }, report)),
        Ok(Err(error)) if matches!(error.kind(), ErrorKind::Lost | ErrorKind::SandboxGone) => {
            Err(unavailable("ended before it answered"))
        }
        // No command was involved, so the mark that one may have started does not apply.
        Ok(Err(error)) => Err(Error::new(error.kind(), error.to_string())),
        Err(_) => Err(unavailable("did not answer in time")),
    }
}

fn report(about: &About) -> Report {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).chars().filter(|c| !c.is_control()).take(200).collect();
    Report {
        uid: about.uid,
        gid: about.gid,
        shell: about.shell.map(text),
        oom_counter: about.oom_counter,
        failed_checks: about.failed_checks.iter().take(16).copied().map(text).collect(),
    }
}

async fn hold(client: Weak<Inner>, every: Duration) {
    loop {
        sleep(every.max(Duration::from_millis(10))).await;
        let Some(client) = client.upgrade().filter(|inner| !inner.closed.load(SeqCst)).map(Client) else { return };
        match client.keep_alive().await {
            Err(error) if error.kind() == ErrorKind::SandboxGone => return,
            Err(error) => tracing::debug!(%error, "cannot keep the sandbox alive"),
            Ok(()) => {}
        }
    }
}
