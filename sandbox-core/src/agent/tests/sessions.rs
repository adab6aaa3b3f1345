use futures::future::try_join_all;

use super::*;
use crate::agent::{Lookup, OnChange, Origin, Sessions, SessionsConfig};
use crate::{Network, Workspace};

fn replicas<const N: usize>(runner: &Runner) -> (Arc<Frail>, [Sessions; N]) {
    let store = Arc::new(Frail::default());
    (store.clone(), [(); N].map(|()| Sessions::new(runner.clone(), store.clone())))
}

fn spec() -> SandboxSpec {
    SandboxSpec::new()
}

#[tokio::test(start_paused = true)]
async fn many_tasks_on_many_replicas_make_one_sandbox() {
    let (backend, runner) = Slow::start();
    let (_, replicas) = replicas::<3>(&runner);
    let opened = try_join_all((0..150).map(|task| replicas[task % 3].open("chat", spec()))).await.unwrap();
    assert_eq!(backend.attempts.load(SeqCst), 1);
    assert!(opened.iter().all(|session| session.sandbox.id() == opened[0].sandbox.id()));
    assert_eq!(opened.iter().filter(|session| session.origin == Origin::Created).count(), 1);

    let other = Sessions::with_config(runner, replicas[0].store(), SessionsConfig::new().namespace("other"));
    assert_eq!(other.open("chat", spec()).await.unwrap().origin, Origin::Created);
    assert_eq!(replicas[0].open("", spec()).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_an_error_and_never_a_second_sandbox() {
    let (backend, runner) = Slow::start();
    let (store, [first, second]) = replicas(&runner);
    let outage = async {
        sleep(SECOND / 2).await;
        store.down.store(true, SeqCst);
    };
    assert_eq!(tokio::join!(first.open("chat", spec()), outage).0.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(second.open("chat", spec()).await.unwrap_err().kind(), ErrorKind::Unavailable);
    store.down.store(false, SeqCst);
    first.open("chat", spec()).await.unwrap();

    backend.failing.store(true, SeqCst);
    assert_eq!(second.open("chat", spec()).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(backend.attempts.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn replicas_agree_on_one_sandbox_whenever_the_store_loses_its_data() {
    for (wiped_at, rebuilding) in (1..12).flat_map(|step| [(step, false), (step, true)]) {
        let (backend, runner) = Slow::start();
        let (store, [first, second]) = replicas(&runner);
        if rebuilding {
            first.open("chat", spec()).await.unwrap().sandbox.destroy().await.unwrap();
        }
        let late = async {
            sleep(wiped_at * SECOND / 8).await;
            store.wipe();
            second.open("chat", spec()).await
        };
        let (one, other) = tokio::try_join!(first.open("chat", spec()), late).unwrap();
        assert_eq!(one.sandbox.id(), other.sandbox.id(), "wiped at {wiped_at}");
        assert_eq!(backend.live().await, [one.sandbox.id().clone()]);
        assert_eq!(one.origin.lost_files() || other.origin.lost_files(), rebuilding, "wiped at {wiped_at}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_open_leaves_no_second_sandbox() {
    let (backend, runner) = Slow::start();
    let (_, [sessions]) = replicas(&runner);
    tokio::time::timeout(SECOND / 2, sessions.open("chat", spec())).await.unwrap_err();
    sessions.open("chat", spec()).await.unwrap();
    sleep(10 * SECOND).await;
    assert_eq!(backend.made(), 1);
}

#[tokio::test(start_paused = true)]
async fn expiry_is_told_from_absence_and_find_makes_nothing() {
    let (backend, runner) = Slow::start();
    let (store, [first, second]) = replicas(&runner);
    assert!(matches!(first.find("chat").await.unwrap(), Lookup::Unknown));
    let old = first.open("chat", spec()).await.unwrap().sandbox;
    store.wipe();
    assert!(matches!(second.find("chat").await.unwrap(), Lookup::Live(found) if found.sandbox.id() == old.id()));
    runner.destroy(old.id()).await.unwrap();
    assert!(matches!(second.find("chat").await.unwrap(), Lookup::Expired));
    assert_eq!((backend.made(), first.bound("chat").await.unwrap().as_ref()), (1, Some(old.id())));

    let rebuilt = second.open("chat", spec()).await.unwrap();
    assert_eq!(rebuilt.origin, Origin::Expired { files_kept: false });
    assert_eq!(first.open("chat", spec()).await.unwrap().sandbox.id(), rebuilt.sandbox.id());
    first.end("chat").await.unwrap();
    assert!(backend.live().await.is_empty() && matches!(second.find("chat").await.unwrap(), Lookup::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_changed_spec_follows_the_chosen_strategy() {
    let (backend, runner) = Slow::start();
    let (store, [eager]) = replicas(&runner);
    let patient = Sessions::with_config(runner, store, SessionsConfig::new().on_change(OnChange::NewSessions));
    let old = eager.open("chat", spec().network(Network::Open)).await.unwrap().sandbox;
    old.write("notes", "kept").await.unwrap();
    assert_eq!(patient.open("chat", spec()).await.unwrap().sandbox.id(), old.id());

    // A spec that cannot be made costs the session nothing.
    assert_eq!(eager.open("chat", spec().pids(1)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    let new = eager.open("chat", spec()).await.unwrap();
    assert_eq!(new.origin, Origin::Changed { files_kept: true });
    assert_eq!(new.sandbox.read("notes").await.unwrap(), b"kept");
    assert_eq!(backend.live().await, [new.sandbox.id().clone()]);
    let moved = eager.open("chat", spec().workspace(Workspace::Named("other".into()))).await.unwrap();
    assert!(moved.origin.lost_files());
}

#[tokio::test(start_paused = true)]
async fn a_binding_to_another_daemon_is_an_error_unless_it_was_swapped_out() {
    let ((_, here), (far, there)) = (Slow::start(), Slow::at("there", &[]));
    let (store, [near]) = replicas(&here);
    let sandbox = near.open("chat", spec()).await.unwrap().sandbox;
    let stranger = Sessions::new(there, store);
    for error in [stranger.open("chat", spec()).await.unwrap_err(), stranger.end("chat").await.unwrap_err()] {
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("is on `here`"), "{error}");
    }
    assert_eq!(far.made(), 0);

    here.swap(far);
    assert_eq!(near.open("chat", spec()).await.unwrap().sandbox.id(), sandbox.id());
    stranger.forget("chat").await.unwrap();
    assert_eq!(stranger.open("chat", spec()).await.unwrap().origin, Origin::Created);
}

#[tokio::test(start_paused = true)]
async fn without_detaching_the_workspace_is_named_and_the_idle_limit_still_holds() {
    let (backend, runner) = Slow::at("host", &[Capability::Detach, Capability::Images]);
    let (_, [sessions]) = replicas(&runner);
    let spec = spec().idle_limit(60 * SECOND);
    for _ in 0..3 {
        sessions.open("chat", spec.clone()).await.unwrap();
        sleep(50 * SECOND).await;
    }
    assert_eq!(backend.made(), 1);
    sleep(20 * SECOND).await;
    assert_eq!(backend.live().await, []);
    assert_eq!(sessions.open("chat", spec).await.unwrap().origin, Origin::Expired { files_kept: true });
    let workspaces: Vec<_> = backend.inner.specs().iter().map(|spec| spec.details().workspace.clone()).collect();
    assert!(matches!(workspaces[0], Workspace::Named(_)) && workspaces[0] == workspaces[1]);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_is_lost_still_ends_the_earlier_sandbox() {
    let (backend, runner) = Slow::start();
    let (store, [sessions]) = replicas(&runner);
    for (network, origin) in
        [(Network::Open, Origin::Created), (Network::default(), Origin::Changed { files_kept: true })]
    {
        store.repeats.store(true, SeqCst);
        let session = sessions.open("chat", spec().network(network)).await.unwrap();
        assert_eq!((session.origin, backend.live().await), (origin, vec![session.sandbox.id().clone()]));
    }
}

#[tokio::test(start_paused = true)]
async fn an_adopted_sandbox_with_another_workspace_has_not_kept_the_files() {
    let (_, runner) = Slow::start();
    let (_, [sessions]) = replicas(&runner);
    let named = |name: &str| spec().workspace(Workspace::Named(name.into()));
    sessions.open("chat", named("one")).await.unwrap().sandbox.destroy().await.unwrap();
    tokio::time::timeout(SECOND / 2, sessions.open("chat", named("other"))).await.unwrap_err();
    sleep(10 * SECOND).await;
    assert!(sessions.open("chat", named("other")).await.unwrap().origin.lost_files());
}
