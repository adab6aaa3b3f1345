//! Faults of the control plane. None may leak or double a sandbox.

use std::time::Duration;

use sandbox_core::{ErrorKind, Filter, SandboxSpec};
use sandbox_e2b_testserver::Fault;

use crate::{CREATE, Cluster, detached, eventually, fails, runner, stdout};

in_both_dialects![
    a_rate_limit_is_waited_out,
    a_create_that_gets_503_is_not_repeated,
    a_create_whose_reply_is_lost_is_not_doubled,
    a_create_that_lands_after_we_gave_up_expires,
    safe_calls_are_repeated,
    a_web_page_is_no_reply,
    a_sweep_goes_on_past_a_failed_delete,
    a_sandbox_without_tokens_is_taken_back,
    processes_that_race_for_a_key_make_one_sandbox,
];

const LIST: &str = "GET /v2/sandboxes";

async fn a_rate_limit_is_waited_out(cluster: Cluster) {
    cluster.inject(CREATE, 1, Fault::status(429, "slow down").header("retry-after", "1"));
    let _sandbox = cluster.sandbox().await;
    let creates = cluster.requests(CREATE);
    assert_eq!((creates.len(), cluster.sandboxes().len()), (2, 1));
    assert!(creates[1].at - creates[0].at >= Duration::from_secs(1));

    cluster.inject(CREATE, 1, Fault::status(429, "slow down").header("retry-after", "86400"));
    fails(cluster.runner().await.create(SandboxSpec::new()).await, ErrorKind::Busy, "slow down");
    cluster.inject(CREATE, 4, Fault::status(429, "too many"));
    let kind = if cluster.is_cube() { ErrorKind::Busy } else { ErrorKind::QuotaExceeded };
    fails(cluster.runner().await.create(SandboxSpec::new()).await, kind, "too many");
    assert_eq!(cluster.sandboxes().len(), 1);
}

async fn a_create_that_gets_503_is_not_repeated(cluster: Cluster) {
    cluster.inject(CREATE, 1, Fault::status(503, "no capacity").header("retry-after", "0"));
    fails(cluster.runner().await.create(SandboxSpec::new()).await, ErrorKind::Unavailable, "no capacity");
    assert_eq!((cluster.requests(CREATE).len(), cluster.sandboxes().len()), (1, 0));
}

async fn a_create_whose_reply_is_lost_is_not_doubled(cluster: Cluster) {
    let runner = runner(cluster.config().request_timeout(Duration::from_mins(10))).await;
    let late = Fault::CutThenLate(Duration::from_millis(300));
    for fault in [Fault::CutAfter, Fault::StatusAfter(503), Fault::StatusAfter(408), Fault::CutBody(9), late] {
        let before = cluster.requests(CREATE).len();
        cluster.inject(CREATE, 1, fault.clone());
        let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
        assert_eq!(stdout(&sandbox, "echo usable").await, "usable\n");
        let ids: Vec<_> = cluster.sandboxes().into_iter().map(|sandbox| sandbox.id).collect();
        assert_eq!(ids, [sandbox.id().name()], "{fault:?}");
        // Cube's token was in the lost reply, so that sandbox is destroyed and then replaced.
        assert_eq!(cluster.requests(CREATE).len() - before, 1 + usize::from(cluster.is_cube()), "{fault:?}");
        sandbox.destroy().await.unwrap();
    }
}

async fn a_create_that_lands_after_we_gave_up_expires(cluster: Cluster) {
    let runner = runner(cluster.config().lease(Duration::from_secs(4))).await;
    cluster.inject(CREATE, 1, Fault::CutAfter);
    cluster.inject(LIST, usize::MAX, Fault::reply(200, "application/json", "[]"));
    fails(runner.create(detached()).await, ErrorKind::Unavailable, "broke");
    assert_eq!(cluster.requests(CREATE).len(), 1);
    cluster.advance(Duration::from_secs(4));
    assert!(cluster.sandboxes().is_empty());
}

async fn safe_calls_are_repeated(cluster: Cluster) {
    let runner = cluster.runner().await;
    let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
    for pattern in [LIST, "POST /sandboxes/*/pause", "POST /sandboxes/*/connect", "DELETE /sandboxes/*"] {
        cluster.inject(pattern, 1, Fault::status(503, "restarting"));
        cluster.inject(pattern, 1, Fault::CutAfter);
    }
    assert_eq!(runner.list(&Filter::new()).await.unwrap().len(), 1);
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    sandbox.destroy().await.unwrap();
    assert!(cluster.sandboxes().is_empty());
}

async fn a_web_page_is_no_reply(cluster: Cluster) {
    let runner = cluster.runner().await;
    let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
    for (status, kind) in [(200, ErrorKind::Protocol), (404, ErrorKind::Protocol), (500, ErrorKind::Unavailable)] {
        let page = Fault::reply(status, "text/html", "<!doctype html><script>alert(1)</script>");
        for pattern in [LIST, CREATE, "DELETE /sandboxes/*"] {
            cluster.inject(pattern, 1, page.clone());
        }
        let error = fails(runner.list(&Filter::new()).await, kind, "a web page");
        assert!(!error.to_string().contains("script"));
        fails(runner.create(SandboxSpec::new()).await, kind, "a web page");
        fails(runner.destroy(sandbox.id()).await, kind, "a web page");
        assert_eq!(cluster.sandboxes().len(), 1);
    }
}

async fn a_sweep_goes_on_past_a_failed_delete(cluster: Cluster) {
    let runner = cluster.runner().await;
    let kept = runner.create(SandboxSpec::new()).await.unwrap();
    // Paused sandboxes past their lifetime, as a dead process would leave them.
    let mut request = cluster.sandboxes()[0].request.clone();
    let record = &mut request["metadata"]["sandbox-runner.record"];
    *record = record.as_str().unwrap().replace("86400000", "1").into();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = |path: String| client.post(cluster.api_url() + &path).header("x-api-key", crate::API_KEY).json(&request);
    for _ in 0..3 {
        post("/sandboxes".into()).send().await.unwrap();
        post(format!("/sandboxes/{}/pause", cluster.sandboxes().pop().unwrap().id)).send().await.unwrap();
    }
    cluster.inject("DELETE /sandboxes/*", 1, Fault::status(500, "node is down"));
    fails(runner.sweep().await, ErrorKind::Unavailable, "node is down");
    assert_eq!(cluster.sandboxes().len(), 2);
    assert_eq!(runner.sweep().await.unwrap().len(), 1);
    assert_eq!(stdout(&runner.connect(kept.id()).await.unwrap(), "echo kept").await, "kept\n");
}

async fn a_sandbox_without_tokens_is_taken_back(cluster: Cluster) {
    cluster.configure(|settings| settings.issue_tokens = false);
    fails(cluster.runner().await.create(SandboxSpec::new()).await, ErrorKind::Unsupported, "anyone could use it");
    assert!(cluster.sandboxes().is_empty() && cluster.requests(crate::START).is_empty());
}

async fn processes_that_race_for_a_key_make_one_sandbox(cluster: Cluster) {
    let create = || async { cluster.runner().await.create(detached().key("conversation")).await.unwrap() };
    let made = futures::future::join_all([create(), create(), create(), create()]).await;
    assert!(made.iter().all(|sandbox| sandbox.id() == made[0].id()));
    eventually("one was left", async || cluster.sandboxes().len() == 1).await;
    assert_eq!(stdout(&made[3], "echo usable").await, "usable\n");
}

#[tokio::test]
#[ignore = "needs root"]
async fn listings_are_read_to_their_empty_last_page() {
    let cluster = Cluster::e2b();
    let runner = cluster.runner().await;
    for _ in 0..4 {
        runner.create(detached()).await.unwrap();
    }
    cluster.configure(|settings| (settings.page_size, settings.empty_last_page) = (2, true));
    assert_eq!(runner.list(&Filter::new()).await.unwrap().len(), 4);
    assert_eq!(cluster.requests(LIST).len(), 3);

    let endless = Fault::reply(200, "application/json", r#"[{"sandboxID": 7}]"#).header("x-next-token", "again");
    cluster.inject(LIST, usize::MAX, endless);
    fails(runner.list(&Filter::new()).await, ErrorKind::Protocol, "do not end");
}
