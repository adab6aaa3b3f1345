//! A loopback E2B or CubeSandbox cluster for tests: control plane, proxy and envd, running real processes.
//!
//! Each sandbox has its own PID, mount, network, IPC and UTS namespaces, and a writable root over this machine's
//! `/usr` and `/etc`. Making those needs root. This is test code and no security boundary: root in a sandbox keeps
//! its capabilities. Nothing is written to disk, and every process ends with the test process.
//!
//! | Template | What it stands for |
//! |---|---|
//! | `base` | an ordinary template with 2 CPUs and 512 MiB |
//! | `desktop` | the same with `Xvfb`, as is any template whose name or image says `desktop` |
//! | `no-envd` | an image in which nothing listens on port 49983 |
//!
//! A build fails if its image's name contains `missing`, or on Cube `no-envd`. The only "internet" is [`SITES`].
#![cfg(target_os = "linux")]

mod api;
mod cluster;
mod envd;
mod faults;
mod http;
mod machine;
mod policy;
mod proxy;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use cluster::{Build, Cluster};
pub use cluster::{SandboxView, TemplateView};
pub use faults::{Fault, Seen};
pub use policy::SITES;
use tokio_util::sync::CancellationToken;

/// The key that the control plane accepts.
pub const API_KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

/// Which product the server imitates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// E2B with envd 0.6.13.
    E2b,
    /// CubeSandbox with envd 0.5.13.
    Cube,
}

/// What a test may change about the cluster.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The sandbox domain that the control plane reports.
    pub domain: String,
    /// The most items on one page of an E2B listing.
    pub page_size: usize,
    /// Whether a listing ends with a cursor that leads to an empty page.
    pub empty_last_page: bool,
    /// How long an E2B sandbox may run without a pause.
    pub lifetime_cap: Duration,
    /// Whether sandboxes get the tokens that were asked for.
    pub issue_tokens: bool,
}

/// A running cluster, with threads of its own. Dropping it ends its sandboxes.
#[derive(Debug)]
pub struct TestServer {
    cluster: Arc<Cluster>,
    api: SocketAddr,
    proxy: SocketAddr,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl TestServer {
    /// Starts a cluster on two free loopback ports.
    ///
    /// # Panics
    ///
    /// If this process may not make namespaces.
    pub fn start(dialect: Dialect) -> Self {
        let [api, proxy] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free loopback port"));
        let [api_address, proxy_address] = [&api, &proxy].map(|listener| listener.local_addr().unwrap());
        let settings = Settings {
            domain: format!("sandboxes.localhost:{}", proxy_address.port()),
            page_size: 100,
            empty_last_page: false,
            lifetime_cap: Duration::from_secs(3600),
            issue_tokens: true,
        };
        let cluster = Arc::new(Cluster::new(dialect, settings));
        let stop = CancellationToken::new();
        let (ready, is_ready) = std::sync::mpsc::channel();
        let thread = std::thread::spawn({
            let (cluster, stop) = (cluster.clone(), stop.clone());
            move || {
                // The runtime's threads are made after this, so that they see the storage too.
                let storage = machine::mount_storage();
                let failed = storage.is_err();
                ready.send(storage).unwrap();
                if !failed {
                    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
                    runtime.unwrap().block_on(run(cluster, api, proxy, stop));
                }
            }
        });
        is_ready.recv().unwrap().expect("the E2B test server needs root, to make namespaces");
        Self { cluster, api: api_address, proxy: proxy_address, stop, thread: Some(thread) }
    }

    /// The product that this server imitates.
    pub fn dialect(&self) -> Dialect {
        self.cluster.dialect
    }

    /// The control plane's URL.
    pub fn api_url(&self) -> String {
        format!("http://{}", self.api)
    }

    /// The proxy's URL, for use as a gateway. Without one, the sandbox domain leads there: it is under `.localhost`.
    pub fn proxy_url(&self) -> String {
        format!("http://{}", self.proxy)
    }

    /// Changes the cluster's settings from now on.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.cluster.state().settings);
    }

    /// Applies `fault` to the next `times` requests whose `METHOD /path` matches `pattern`, where one `*` stands for
    /// any text.
    pub fn inject(&self, pattern: &str, times: usize, fault: Fault) {
        self.cluster.faults.add(pattern, times, fault);
    }

    /// Withdraws the faults that are still to come.
    pub fn heal(&self) {
        self.cluster.faults.clear();
    }

    /// The requests so far, on both ports, that match `pattern` (as in [`inject`](Self::inject)).
    pub fn requests(&self, pattern: &str) -> Vec<Seen> {
        self.cluster.faults.seen(pattern)
    }

    /// The sandboxes that exist now, oldest first.
    pub fn sandboxes(&self) -> Vec<SandboxView> {
        self.cluster.sandbox_views()
    }

    /// The templates and snapshots that exist now, oldest first.
    pub fn templates(&self) -> Vec<TemplateView> {
        self.cluster.template_views()
    }

    /// Lets every build that is under way succeed.
    pub fn finish_builds(&self) {
        for template in &mut self.cluster.state().templates {
            if matches!(template.build, Build::Running(_)) {
                template.build = Build::Ready;
            }
        }
    }

    /// From now on only [`advance`](Self::advance) moves the clock, so that a slow machine expires nothing.
    pub fn stop_clock(&self) {
        self.cluster.state().stopped_at.get_or_insert_with(SystemTime::now);
    }

    /// Moves the control plane's clock forward.
    pub fn advance(&self, by: Duration) {
        self.cluster.state().skew += by;
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.stop.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

async fn run(cluster: Arc<Cluster>, api: TcpListener, proxy: TcpListener, stop: CancellationToken) {
    let for_api = cluster.clone();
    tokio::spawn(http::serve(api, stop.clone(), move |request, connection| {
        faults::intercept(for_api.clone(), request, connection, api::handle)
    }));
    let for_proxy = cluster.clone();
    tokio::spawn(http::serve(proxy, stop.clone(), move |request, connection| {
        faults::intercept(for_proxy.clone(), request, connection, proxy::handle)
    }));
    // Looking at the state expires what is due.
    while stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(200))).await.is_some() {
        drop(cluster.state());
    }
    let sandboxes = std::mem::take(&mut cluster.state().sandboxes);
    for sandbox in sandboxes {
        sandbox.machine.shut_down().await;
    }
}
