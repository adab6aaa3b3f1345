use super::*;
use crate::agent::{Slot, Tickets};

#[tokio::test(start_paused = true)]
async fn a_ticket_works_once_and_only_within_its_lifetime() {
    let tickets = Tickets::new(Arc::new(MemorySessionStore::new()));
    let (used, late) =
        (tickets.issue("a", 120 * SECOND).await.unwrap(), tickets.issue("b", 120 * SECOND).await.unwrap());
    sleep(119 * SECOND).await;
    assert_eq!(tickets.redeem(&used).await.unwrap().as_deref(), Some("a"));
    assert_eq!(tickets.redeem(&used).await.unwrap(), None);
    sleep(SECOND).await;
    assert_eq!(tickets.redeem(&late).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_slot_has_one_holder_until_it_is_released_or_dropped() {
    let store = Arc::new(Frail::default());
    let acquire = async || Slot::acquire(store.clone(), "desktop", 8 * SECOND).await.unwrap();
    let slot = acquire().await.unwrap();
    sleep(100 * SECOND).await;
    assert!(acquire().await.is_none());
    slot.release().await.unwrap();
    drop(acquire().await.unwrap());
    sleep(SECOND).await;
    assert!(acquire().await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_holder_outlasts_a_short_outage_and_learns_of_a_loss_in_time() {
    let store = Arc::new(Frail::default());
    let is_lost_within = async |slot: &Slot, time| tokio::time::timeout(time, slot.lost()).await.is_ok();
    let slot = Slot::acquire(store.clone(), "a", 8 * SECOND).await.unwrap().unwrap();
    store.down.store(true, SeqCst);
    sleep(5 * SECOND).await;
    store.down.store(false, SeqCst);
    assert!(!is_lost_within(&slot, 60 * SECOND).await);
    store.down.store(true, SeqCst);
    assert!(is_lost_within(&slot, 8 * SECOND).await);

    store.down.store(false, SeqCst);
    let first = Slot::acquire(store.clone(), "b", 8 * SECOND).await.unwrap().unwrap();
    store.wipe();
    let _second = Slot::acquire(store.clone(), "b", 8 * SECOND).await.unwrap().unwrap();
    assert!(is_lost_within(&first, 3 * SECOND).await);
    first.release().await.unwrap();
    assert!(Slot::acquire(store.clone(), "b", SECOND).await.unwrap().is_none());
}
