//! How long sandboxes live. The server's clock is moved, so that nothing waits out a real limit.

use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Filter, SandboxSpec, SandboxState};
use sandbox_e2b_testserver::Fault;

use crate::{Cluster, START, detached, eventually, fails, runner, stdout};

in_both_dialects![
    an_owner_renews_its_short_lease_and_a_dead_one_does_not,
    an_idle_sandbox_ends_unless_it_has_a_key,
    the_maximum_lifetime_bounds_every_renewal,
    a_running_command_renews_a_detached_sandbox,
    renewal_goes_on_after_a_request_that_hangs,
    another_process_neither_shortens_nor_holds_a_lease,
];

const RENEW: &str = "POST /sandboxes/*/timeout";

async fn an_owner_renews_its_short_lease_and_a_dead_one_does_not(cluster: Cluster) {
    let config = cluster.config().lease(Duration::from_secs(4));
    let (made, is_made) = tokio::sync::oneshot::channel();
    let (die, dies) = tokio::sync::oneshot::channel::<()>();
    // A runtime that ends without dropping the sandbox is an owner that was killed.
    let owner = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            std::mem::forget(runner(config).await.create(SandboxSpec::new()).await.unwrap());
            made.send(()).unwrap();
            dies.await.unwrap_err();
        });
    });
    is_made.await.unwrap();
    eventually("it was renewed while idle", async || cluster.requests(RENEW).len() > 1).await;
    drop(die);
    owner.join().unwrap();
    assert!(cluster.requests(RENEW).iter().all(|renewal| renewal.body["timeout"] == 4));
    eventually("it expired", async || {
        cluster.advance(Duration::from_secs(4));
        cluster.sandboxes().is_empty()
    })
    .await;
}

async fn an_idle_sandbox_ends_unless_it_has_a_key(cluster: Cluster) {
    let runner = cluster.runner().await;
    let spec = detached().idle_limit(Duration::from_mins(40));
    runner.create(spec.clone()).await.unwrap();
    let keyed = runner.create(spec.clone().key("conversation")).await.unwrap();
    keyed.write("file", "kept").await.unwrap();
    cluster.advance(Duration::from_mins(40));
    assert!(cluster.sandboxes().iter().map(|sandbox| sandbox.paused).eq([false, false]));

    cluster.advance(Duration::from_mins(16));
    let listed = runner.list(&Filter::new()).await.unwrap();
    assert!(listed.iter().map(|info| (&info.id, info.state)).eq([(keyed.id(), SandboxState::Paused)]));
    let again = cluster.runner().await.create(spec.key("conversation")).await.unwrap();
    assert_eq!((again.id(), &*stdout(&again, "cat file").await), (keyed.id(), "kept"));
}

async fn a_running_command_renews_a_detached_sandbox(cluster: Cluster) {
    let runner = runner(cluster.config().lease(Duration::from_secs(4))).await;
    let sandbox = runner.create(detached().idle_limit(Duration::from_secs(1))).await.unwrap();
    let _process = sandbox.spawn(Command::new(["sleep", "3000"])).await.unwrap();
    // Together these steps are longer than the lease.
    for _ in 0..3 {
        cluster.advance(Duration::from_secs(2));
        eventually("it was renewed", async || cluster.sandboxes()[0].remaining == Some(Duration::from_secs(4))).await;
    }
}

async fn renewal_goes_on_after_a_request_that_hangs(cluster: Cluster) {
    let config = cluster.config().lease(Duration::from_secs(4)).request_timeout(Duration::from_hours(1));
    let _sandbox = runner(config).await.create(SandboxSpec::new()).await.unwrap();
    cluster.inject(RENEW, 1, Fault::HangAfter);
    let before = cluster.requests(RENEW).len();
    eventually("another was sent", async || cluster.requests(RENEW).len() > before + 1).await;
}

async fn another_process_neither_shortens_nor_holds_a_lease(cluster: Cluster) {
    let (owned, other) = (cluster.sandbox().await, runner(cluster.config().lease(Duration::from_secs(4))).await);
    other.connect(owned.id()).await.unwrap().keep_alive().await.unwrap();
    assert_eq!(cluster.requests(RENEW).len(), 1, "only the owner renews");

    let shared = cluster.runner().await.create(detached().idle_limit(Duration::from_secs(1))).await.unwrap();
    other.connect(shared.id()).await.unwrap().keep_alive().await.unwrap();
    assert!(cluster.requests(RENEW).iter().all(|renewal| renewal.body["timeout"] == 1800));
}

async fn the_maximum_lifetime_bounds_every_renewal(cluster: Cluster) {
    let sandbox = cluster.runner().await.create(detached().max_lifetime(Duration::from_mins(10))).await.unwrap();
    sandbox.keep_alive().await.unwrap();
    assert!(cluster.sandboxes()[0].remaining.unwrap() <= Duration::from_mins(10));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_deadline_past_the_providers_cap_is_refused_beforehand() {
    let cluster = Cluster::e2b();
    let sandbox = cluster.sandbox().await;
    let long = || Command::new(["true"]).timeout(Duration::from_hours(2));
    let starts = cluster.requests(START).len();
    assert!(!fails(sandbox.exec(long()).await, ErrorKind::QuotaExceeded, "at most").may_have_started());
    assert_eq!(cluster.requests(START).len(), starts);

    cluster.configure(|settings| settings.lifetime_cap = Duration::from_hours(24));
    assert!(sandbox.exec(long()).await.unwrap().success());
    assert!(cluster.sandboxes()[0].remaining.unwrap() <= Duration::from_mins(30), "the short lease is back");
    let requests = cluster.requests("*").len();
    sandbox.exec(long()).await.unwrap();
    assert_eq!(cluster.requests("*").len(), requests + 1, "the answer is remembered");
}
