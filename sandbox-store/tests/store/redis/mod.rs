//! The session store against a real `redis-server`.

mod fixture;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use sandbox_core::agent::{MemorySessionStore, SessionStore, Sessions, SessionsConfig, Slot, Tickets};
use sandbox_core::{ErrorKind, Runner, SandboxSpec};
use sandbox_store::RedisSessionStore;
use tokio::process::{Child, Command};

use self::fixture::{Files, PASSWORD, PATIENCE, eventually, start_redis, store, url};

const HOUR: Duration = Duration::from_hours(1);
const REPLICA: &str = "SANDBOX_TEST_REPLICA";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_and_memory_keep_the_same_contract() {
    let folder = tempfile::tempdir().unwrap();
    let _redis = start_redis(folder.path()).await;
    let stores: [Arc<dyn SessionStore>; 2] =
        [Arc::new(store(folder.path()).await), Arc::new(MemorySessionStore::new())];
    for store in stores {
        let (key, odd) = ("a key\r\n*", "\"]] é\0\r\n");
        assert!(!store.put_if(key, Some(""), "x", HOUR).await.unwrap());
        assert!(store.put_if(key, None, "", HOUR).await.unwrap());
        assert!(!store.put_if(key, None, "x", HOUR).await.unwrap());
        assert!(store.put_if(key, Some(""), odd, Duration::MAX).await.unwrap());
        assert!(!store.remove_if(key, "other").await.unwrap());
        assert_eq!(store.get(key).await.unwrap().as_deref(), Some(odd));
        assert!(store.remove_if(key, odd).await.unwrap() && !store.remove_if(key, odd).await.unwrap());

        assert!(store.put_if("new", None, "x", Duration::ZERO).await.unwrap());
        assert!(store.put_if("renewed", None, "x", HOUR).await.unwrap());
        assert!(store.put_if("renewed", Some("x"), "x", Duration::from_millis(50)).await.unwrap());
        for key in ["new", "renewed"] {
            eventually("the value expired", async || store.get(key).await.unwrap().is_none()).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_ticket_or_a_slot_goes_to_one_replica() {
    let folder = tempfile::tempdir().unwrap();
    let _redis = start_redis(folder.path()).await;
    let stores = [Arc::new(store(folder.path()).await), Arc::new(store(folder.path()).await)];
    let replica = |task: usize| stores[task % 2].clone();
    let ticket = &Tickets::new(replica(0)).issue("claims", HOUR).await.unwrap();
    let apart = Tickets::new(Arc::new(store(folder.path()).await.prefix("other:")));
    assert_eq!(apart.redeem(ticket).await.unwrap(), None);
    let redeemed = join_all((0..50).map(async |task| Tickets::new(replica(task)).redeem(ticket).await.unwrap())).await;
    assert_eq!(redeemed.into_iter().flatten().collect::<Vec<_>>(), ["claims"]);

    let slots = try_join_all((0..50).map(|task| Slot::acquire(replica(task), "desktop", HOUR))).await.unwrap();
    let [slot]: [Slot; 1] = slots.into_iter().flatten().collect::<Vec<_>>().try_into().unwrap();
    slot.release().await.unwrap();
    assert!(Slot::acquire(replica(1), "desktop", HOUR).await.unwrap().is_some());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn failures_are_typed_bounded_and_show_no_password() {
    let folder = tempfile::tempdir().unwrap();
    let redis = start_redis(folder.path()).await;
    let good = url(folder.path());
    for (url, expected) in [
        (format!("{good}-wrong"), ErrorKind::Forbidden),
        (good.replace("redis.sock", "absent.sock"), ErrorKind::Unavailable),
        (format!("http://:{PASSWORD}@example.invalid"), ErrorKind::InvalidInput),
    ] {
        let error = RedisSessionStore::connect(&url).await.unwrap_err();
        assert!(error.kind() == expected && !format!("{error:#} {error:?}").contains(PASSWORD), "{error:?}");
    }

    let store = store(folder.path()).await.timeout(Duration::from_millis(200));
    assert!(!format!("{store:?}").contains(PASSWORD));
    let pid = redis.id().unwrap().to_string();
    let signal = async |name| Command::new("sh").args(["-c", "kill -s $0 $1", name, &pid]).status().await.unwrap();
    signal("STOP").await;
    let timed_out = async || store.get("key").await.is_err_and(|error| error.kind() == ErrorKind::Unavailable);
    eventually("a silent server was given up on", timed_out).await;
    signal("CONT").await;
    assert_eq!(store.timeout(PATIENCE).get("key").await.unwrap(), None);
}

async fn sessions(folder: &Path, lease: Duration) -> Sessions {
    let (runner, store) = (Runner::new(Files(folder.into())), Arc::new(store(folder).await));
    Sessions::with_config(runner, store, SessionsConfig::new().lease(lease))
}

/// The names of the sandboxes that 50 tasks get for one key.
async fn open_50(sessions: &Sessions) -> Vec<String> {
    let task = |sessions: Sessions| tokio::spawn(async move { sessions.open("chat", SandboxSpec::new()).await });
    let opened = try_join_all((0..50).map(|_| task(sessions.clone()))).await.unwrap();
    let names = opened.into_iter().map(|session| session.unwrap().sandbox.id().name().to_owned());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Runs the test called `name` again in a process of its own, where [`acted_as_replica`] takes over.
fn spawn_replica(name: &str, folder: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", &format!("redis::{name}")]).env(REPLICA, folder);
    command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

async fn acted_as_replica(lease: Duration) -> bool {
    let Some(folder) = std::env::var_os(REPLICA) else { return false };
    let (folder, pid) = (Path::new(&folder), std::process::id());
    let sessions = sessions(folder, lease).await;
    fs::write(folder.join(format!("ready-{pid}")), "").unwrap();
    fs::write(folder.join(format!("got-{pid}")), open_50(&sessions).await.join(" ")).unwrap();
    true
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn two_processes_with_50_tasks_each_make_one_sandbox() {
    if acted_as_replica(HOUR).await {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (_redis, backend) = (start_redis(folder.path()).await, Files(folder.path().into()));
    fs::write(backend.gate(), "").unwrap();
    let replicas = [(); 2].map(|()| spawn_replica("two_processes_with_50_tasks_each_make_one_sandbox", folder.path()));
    eventually("both were at work", async || backend.names("ready").len() == 2 && !backend.names("live").is_empty())
        .await;
    fs::remove_file(backend.gate()).unwrap();
    for mut replica in replicas {
        let got = folder.path().join(format!("got-{}", replica.id().unwrap()));
        assert!(replica.wait().await.unwrap().success());
        assert_eq!(backend.names("made"), [fs::read_to_string(got).unwrap()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_replica_killed_in_mid_create_is_taken_over() {
    if acted_as_replica(Duration::from_secs(1)).await {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (_redis, backend) = (start_redis(folder.path()).await, Files(folder.path().into()));
    fs::write(backend.gate(), "").unwrap();
    let mut victim = spawn_replica("a_replica_killed_in_mid_create_is_taken_over", folder.path());
    eventually("it was in mid-create", async || !backend.names("live").is_empty()).await;
    let survivor = sessions(folder.path(), HOUR).await;
    let (got, killed) = tokio::join!(open_50(&survivor), victim.kill());
    killed.unwrap();
    assert_eq!((got.len(), &got), (1, &backend.names("made")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_restart_of_redis_doubles_and_leaks_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (mut redis, backend) = (start_redis(folder.path()).await, Files(folder.path().into()));
    let (first, second) = (sessions(folder.path(), HOUR).await, sessions(folder.path(), HOUR).await);
    fs::write(backend.gate(), "").unwrap();
    let crash = async {
        eventually("it was in mid-create", async || !backend.names("live").is_empty()).await;
        redis.kill().await.unwrap();
        fs::remove_file(backend.gate()).unwrap();
    };
    let (interrupted, ()) = tokio::join!(first.open("chat", SandboxSpec::new()), crash);
    assert_eq!(interrupted.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(second.open("chat", SandboxSpec::new()).await.unwrap_err().kind(), ErrorKind::Unavailable);

    for _ in 0..2 {
        let mut redis = start_redis(folder.path()).await;
        let (one, other) = tokio::join!(open_50(&first), open_50(&second));
        assert_eq!((one.len(), &one, &other), (1, &backend.names("made"), &backend.names("live")));
        redis.kill().await.unwrap();
    }
    let _redis = start_redis(folder.path()).await;
    second.end("chat").await.unwrap();
    assert!(backend.names("live").is_empty());
}
