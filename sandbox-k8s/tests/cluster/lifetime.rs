//! Pods, streams and owners that go away.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use sandbox_core::agent::{MemorySessionStore, Origin, Sessions};
use sandbox_core::testing::Fixture;
use sandbox_core::util::lock;
use sandbox_core::{ErrorKind, Network, SandboxSpec, Workspace};
use sandbox_k8s::K8sConfig;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::{UNENFORCED, cluster, eventually, long_command, runner, small_requests, stdout, succeeds};

/// Set to an image, it makes this program the owner of one sandbox.
pub(crate) const OWNER: &str = "SANDBOX_TEST_K8S_OWNER";

pub(crate) async fn deleted_pod_is_lost_and_the_session_rebuilds(fixture: Fixture) {
    let (cluster, name) = (cluster().await, fixture.unique_name());
    let sessions = Sessions::new(fixture.runner().clone(), Arc::new(MemorySessionStore::new()));
    let spec = fixture.spec().workspace(Workspace::Named(name.into()));
    let first = sessions.open("chat", spec.clone()).await.unwrap().sandbox;
    stdout(&first, "git init -q . && echo kept >file").await;
    assert_eq!(fixture.runner().remove_workspace(name).await.unwrap_err().kind(), ErrorKind::Conflict);

    let (process, pod) = (long_command(&first).await, cluster.pod_of(UNENFORCED, &first).await);
    cluster
        .kubectl(UNENFORCED, &format!("delete pod --wait=false {}", pod["metadata"]["name"].as_str().unwrap()))
        .await;
    let error = process.wait().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Lost && error.may_have_started(), "{error:?}");

    let second = sessions.open("chat", spec).await.unwrap();
    assert!(matches!(second.origin, Origin::Expired { files_kept: true, .. }), "{:?}", second.origin);
    assert_eq!(stdout(&second.sandbox, "git status --short; cat file").await, "?? file\nkept");
    sessions.end("chat").await.unwrap();
}

/// A way to the API server whose connections can be cut.
struct Relay {
    kubeconfig: tempfile::NamedTempFile,
    connections: Arc<Mutex<JoinSet<()>>>,
    _listener: JoinSet<()>,
}

impl Relay {
    async fn start() -> Self {
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(cluster().await.kubeconfig(UNENFORCED)).unwrap()).unwrap();
        let (listener, server) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), &mut config["clusters"][0]["cluster"]["server"]);
        let target = server.as_str().unwrap().trim_start_matches("https://").to_owned();
        *server = format!("https://{}", listener.local_addr().unwrap()).into();
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, config.to_string()).unwrap();

        let (connections, mut task) = (Arc::<Mutex<JoinSet<()>>>::default(), JoinSet::new());
        let accepted = connections.clone();
        task.spawn(async move {
            loop {
                let mut near = listener.accept().await.unwrap().0;
                let mut far = TcpStream::connect(&target).await.unwrap();
                lock(&accepted).spawn(async move { drop(copy_bidirectional(&mut near, &mut far).await) });
            }
        });
        Self { kubeconfig, connections, _listener: task }
    }

    async fn cut(&self) {
        let mut connections = std::mem::take(&mut *lock(&self.connections));
        connections.shutdown().await;
    }
}

pub(crate) async fn broken_stream_reconnects_and_any_replica_connects(fixture: Fixture) {
    let relay = Relay::start().await;
    let maker = runner(small_requests(K8sConfig::new().kubeconfig(relay.kubeconfig.path()))).await;
    let sandbox = maker.create(fixture.spec().detached(true)).await.unwrap();
    let server = stdout(&sandbox, "echo run >>count; sleep 4000 & echo $!").await;
    let process = long_command(&sandbox).await;
    relay.cut().await;
    assert_eq!(process.wait().await.unwrap_err().kind(), ErrorKind::Lost);

    assert_eq!(stdout(&sandbox, &format!("kill -0 {server} && cat count")).await, "run");
    let replica = fixture.runner().connect(sandbox.id()).await.unwrap();
    eventually("the lost command has ended", || async { !succeeds(&replica, "pgrep -fx 'sleep 3000'").await }).await;
    assert!(succeeds(&replica, "pgrep -fx 'sleep 4000'").await);
}

pub(crate) fn be_an_owner() -> ! {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let spec = SandboxSpec::new().image(std::env::var(OWNER).unwrap().parse().unwrap()).network(Network::Open);
        let runner = runner(small_requests(K8sConfig::new())).await;
        let sandbox = runner.create(spec.idle_limit(Duration::from_secs(10))).await.unwrap();
        println!("{}", sandbox.id());
        // It ends by itself if the case that should kill it does not.
        tokio::time::sleep(Duration::from_mins(10)).await;
        std::process::exit(1)
    })
}

pub(crate) async fn killed_owner_leaves_no_job(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let mut owner = tokio::process::Command::new(std::env::current_exe().unwrap())
        .env(OWNER, cluster.busybox.as_str())
        .env("KUBECONFIG", cluster.kubeconfig(&namespace))
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let id = BufReader::new(owner.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    assert_eq!(cluster.kubectl(&namespace, "get jobs --output=name").await, id.replace("k8s:", "job.batch/"));
    owner.kill().await.unwrap();
    cluster.until_empty(&namespace).await;
}

pub(crate) async fn twenty_sandboxes_run_at_once(fixture: Fixture) {
    let spec = fixture.spec().image(cluster().await.busybox.clone());
    let sandboxes =
        join_all((0..20).map(|number| fixture.create(spec.clone().env("NUMBER", number.to_string())))).await;
    assert_eq!(fixture.runner().list(&fixture.filter()).await.unwrap().len(), 20);
    let answers = join_all(sandboxes.iter().map(|sandbox| stdout(sandbox, "echo $NUMBER >>mine; cat mine"))).await;
    assert_eq!(answers, (0..20).map(|number| number.to_string()).collect::<Vec<_>>());
}
