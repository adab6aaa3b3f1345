use std::collections::BTreeSet;

use futures::future::join_all;
use tokio::time::Instant;

use super::*;
use crate::Command;
use crate::agent::{Pool, PoolConfig};

fn spec(name: &str) -> SandboxSpec {
    SandboxSpec::new().label("name", name)
}

#[tokio::test(start_paused = true)]
async fn a_caller_waits_for_neither_start_nor_removal_and_the_stock_refills() {
    let (backend, runner) = Slow::start();
    let pool = Pool::new(runner, PoolConfig::new().ready(6)).unwrap();
    pool.warm(spec("a")).await.unwrap();
    let start = Instant::now();
    for _ in 0..6 {
        assert!(pool.run(spec("a"), Command::new(["true"])).await.unwrap().success());
    }
    assert_eq!(start.elapsed(), Duration::ZERO);
    sleep(10 * SECOND).await;
    assert_eq!((pool.status().ready, backend.live().await.len(), backend.made()), (6, 6, 12));
    pool.close().await;
    assert_eq!(backend.live().await, []);
    assert_eq!(pool.take(spec("a")).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn callers_are_served_in_order_within_the_limit_and_never_share() {
    let (backend, runner) = Slow::start();
    let pool = Pool::new(runner, PoolConfig::new().ready(3).max_live(3).wait(1000 * SECOND)).unwrap();
    pool.warm(spec("unwanted")).await.unwrap();
    let served = Mutex::new(Vec::new());
    let caller = async |number: u32| {
        sleep(number * Duration::from_millis(10)).await;
        let sandbox = pool.take(spec(["a", "b"][number as usize % 2])).await.unwrap();
        lock(&served).push((Instant::now(), number, sandbox.id().clone()));
        sleep(SECOND * (1 + number % 3)).await;
    };
    join_all((0..25).map(caller)).await;
    let mut served = served.into_inner().unwrap();
    served.sort();
    assert_eq!(served.iter().map(|each| each.1).collect::<Vec<_>>(), Vec::from_iter(0..25));
    assert_eq!(served.iter().map(|each| &each.2).collect::<BTreeSet<_>>().len(), 25);
    assert_eq!(backend.most_live.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn the_queue_has_a_deadline_and_a_cancelled_caller_frees_its_place() {
    let (backend, runner) = Slow::start();
    let pool = Pool::new(runner, PoolConfig::new().ready(0).max_live(1).wait(30 * SECOND)).unwrap();
    tokio::time::timeout(SECOND / 2, pool.take(spec("a"))).await.unwrap_err();
    let held = pool.take(spec("a")).await.unwrap();
    let (clone, start) = (held.clone(), Instant::now());
    assert_eq!(pool.take(spec("a")).await.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!((start.elapsed(), pool.status().waiting), (30 * SECOND, 0));
    drop(held);
    pool.take(spec("a")).await.unwrap();
    assert_eq!(clone.keep_alive().await.unwrap_err().kind(), ErrorKind::SandboxGone);
    assert_eq!(backend.most_live.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn dead_old_and_swapped_out_stock_is_never_handed_out() {
    let (backend, runner) = Slow::start();
    let pool = Pool::new(runner.clone(), PoolConfig::new().max_age(60 * SECOND)).unwrap();
    pool.warm(spec("a")).await.unwrap();
    for id in backend.live().await {
        runner.destroy(&id).await.unwrap();
    }
    assert!(pool.run(spec("a"), Command::new(["true"])).await.unwrap().success());

    pool.take(spec("once")).await.unwrap();
    sleep(10 * SECOND).await;
    let early = backend.live().await;
    sleep(80 * SECOND).await;
    let late = backend.live().await;
    assert!(early.len() == 4 && late.len() == 2 && late.iter().all(|id| !early.contains(id)));

    let (other, _) = Slow::at("there", &[]);
    runner.swap(other.clone());
    let taken = pool.take(spec("a")).await.unwrap();
    assert!(other.live().await.contains(taken.id()));
    sleep(10 * SECOND).await;
    runner.allow_creation(false);
    assert_eq!(pool.take(spec("a")).await.unwrap_err().kind(), ErrorKind::Forbidden);
    drop((taken, pool));
    sleep(10 * SECOND).await;
    assert_eq!([backend.live().await, other.live().await], [[], []]);
}

#[tokio::test(start_paused = true)]
async fn a_failing_backend_is_reported_and_not_hammered() {
    let (backend, runner) = Slow::start();
    let pool = Pool::new(runner.clone(), PoolConfig::new()).unwrap();
    backend.failing.store(true, SeqCst);
    assert_eq!(pool.warm(spec("a")).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(pool.take(spec("a")).await.unwrap_err().kind(), ErrorKind::Unavailable);
    sleep(60 * SECOND).await;
    assert!(backend.attempts.load(SeqCst) < 30);
    backend.failing.store(false, SeqCst);
    sleep(10 * SECOND).await;
    assert_eq!((pool.status().ready, pool.status().live), (2, 2));
    assert_eq!(Pool::new(runner, PoolConfig::new().max_live(1)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn a_swap_to_new_settings_for_the_same_daemon_discards_the_stock() {
    let ((lax, runner), (strict, _)) = (Slow::start(), Slow::start());
    let pool = Pool::new(runner.clone(), PoolConfig::new()).unwrap();
    pool.warm(spec("a")).await.unwrap();
    runner.swap(strict.clone());
    pool.run(spec("a"), Command::new(["true"])).await.unwrap();
    assert_eq!((lax.inner.commands().len(), strict.inner.commands().len()), (0, 1));
}
