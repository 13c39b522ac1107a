//! The suite that every store in this crate passes, for authors of other stores.
//!
//! ```
//! use actix_web_idempotency::store::{MemoryStore, conformance};
//!
//! # actix_web::rt::System::new().block_on(async {
//! conformance::run(MemoryStore::isolated()).await;
//! # });
//! ```
//!
//! Each case uses fresh ids, needs a Tokio runtime, and panics with the rule that was broken. A store
//! may leave out `checkpoint` and `peek`: the suite then prints what it cannot be used for.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    contract::{Claim, Hold, Store, Stored},
    error::Error,
    id::RecordId,
};

const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_secs(1);
const PAST_SHORT: Duration = Duration::from_millis(1200);

/// Runs every case, in a few seconds.
pub async fn run(store: impl Store) {
    store.open().expect("the store opens");
    let store: Arc<dyn Store> = Arc::new(store);
    let s = &*store;
    records_come_back_whole(s).await;
    a_held_id_is_busy(s).await;
    release_leaves_nothing(s).await;
    a_trace_lasts_until_a_record(s).await;
    a_dropped_hold_leaves_its_trace(s).await;
    remove_takes_one_id_only(s).await;
    a_checkpoint_replaces_the_trace(s).await;
    peek_tells_and_changes_nothing(s).await;
    let expiry = futures_util::future::join(records_expire(s), traces_expire(s));
    futures_util::future::join(expiry, a_live_claim_outlasts_its_ttl(s)).await;
    let handles = [Arc::clone(&store), store];
    one_of_many_racers_wins(&handles).await;
    holders_never_overlap(&handles).await;
}

/// Runs every case, and those for a store that processes share.
///
/// Make the two handles as two processes would, on one backend. `lease` is how long they keep a claim
/// that is not renewed; the cases take three times that. For a store without leases it is zero.
pub async fn run_shared(one: impl Store, other: impl Store, lease: Duration) {
    let handles: Handles = [Arc::new(one), Arc::new(other)];
    run(Arc::clone(&handles[0])).await;
    let [one, other] = [&*handles[0], &*handles[1]];
    other.open().expect("the store opens");

    let id = fresh_id();
    let mut hold = expect_won(one, id, LONG).await;
    let claim = other.claim(id, b"later", LONG).await.expect("claim");
    assert!(matches!(claim, Claim::Busy), "the other handle does not see a claim: {claim:?}");
    for _ in 0..6 {
        sleep(lease / 2).await;
        let claim = other.claim(id, b"later", LONG).await.expect("claim");
        assert!(matches!(claim, Claim::Busy), "a live holder's lease was not renewed: {claim:?}");
    }
    hold.complete("shared".into(), LONG).await.expect("complete");
    expect_record(other, id, b"shared").await;
    assert!(other.remove(id).await.expect("remove"), "remove found nothing");
    expect_won(one, id, LONG).await.abandon().await.expect("abandon");
    expect_interrupted(other, id).await;

    one_of_many_racers_wins(&handles).await;
    holders_never_overlap(&handles).await;
}

type Handles = [Arc<dyn Store>; 2];

async fn records_come_back_whole(store: &dyn Store) {
    for size in [0, 1, 300, 9000, 1 << 20] {
        let record: Bytes = (0..size).map(|n| (n % 256) as u8).collect();
        let id = recorded(store, record.clone(), LONG).await;
        expect_record(store, id, &record).await;
        expect_record(store, id, &record).await;
    }
}

async fn a_held_id_is_busy(store: &dyn Store) {
    let id = fresh_id();
    let mut hold = expect_won(store, id, LONG).await;
    expect_busy(store, id).await;
    assert!(!store.remove(id).await.expect("remove"), "remove took a held claim");
    expect_busy(store, id).await;
    hold.release().await.expect("release");
}

async fn release_leaves_nothing(store: &dyn Store) {
    let id = fresh_id();
    let mut first = expect_won(store, id, LONG).await;
    first.release().await.expect("release");
    let mut second = expect_won(store, id, LONG).await;
    drop(first);
    expect_busy(store, id).await;
    second.release().await.expect("release");
    assert!(!store.remove(id).await.expect("remove"), "release left something");
}

async fn a_trace_lasts_until_a_record(store: &dyn Store) {
    let id = abandoned(store, LONG).await;
    expect_interrupted(store, id).await.release().await.expect("release");
    expect_interrupted(store, id).await.abandon().await.expect("abandon");
    let mut hold = expect_interrupted(store, id).await;
    expect_busy(store, id).await;
    hold.complete("done".into(), LONG).await.expect("complete");
    drop(hold);
    expect_record(store, id, b"done").await;
}

async fn a_dropped_hold_leaves_its_trace(store: &dyn Store) {
    let id = fresh_id();
    drop(expect_won(store, id, LONG).await);
    let claim = when_free(store, id).await;
    assert!(matches!(claim, Claim::Interrupted { .. }), "after a drop: {claim:?}");
}

async fn remove_takes_one_id_only(store: &dyn Store) {
    let same = Bytes::from(vec![7; 100_000]);
    let removed = recorded(store, same.clone(), LONG).await;
    let kept = recorded(store, same.clone(), LONG).await;
    for id in [removed, abandoned(store, LONG).await] {
        assert!(store.remove(id).await.expect("remove"), "remove found nothing");
        expect_won(store, id, LONG).await.release().await.expect("release");
    }
    expect_record(store, kept, &same).await;
}

async fn a_checkpoint_replaces_the_trace(store: &dyn Store) {
    let id = fresh_id();
    let mut hold = expect_won(store, id, LONG).await;
    for size in [30, 31, 5000, 200_000] {
        let trace: Bytes = (0..size).map(|n| (n % 251) as u8).collect();
        match hold.checkpoint(trace.clone()).await {
            Err(error @ Error::Unsupported(_)) => {
                return eprintln!("{error}, so `Steps` do not work on it");
            }
            result => result.expect("checkpoint"),
        }
        expect_busy(store, id).await;
        if size == 31 {
            drop(hold)
        } else {
            hold.abandon().await.expect("abandon")
        }
        // A recovery that is released must leave the checkpoint as it was.
        let recover = async || match when_free(store, id).await {
            Claim::Interrupted { hold, trace: found } if found == trace => hold,
            other => panic!("after a checkpoint the id is {other:?}, or has another trace"),
        };
        recover().await.release().await.expect("release");
        hold = recover().await;
    }
    hold.complete("done".into(), LONG).await.expect("complete");
    expect_record(store, id, b"done").await;
}

async fn peek_tells_and_changes_nothing(store: &dyn Store) {
    let (id, trace) = (fresh_id(), Bytes::from_static(b"first\0\xff"));
    if let Err(error @ Error::Unsupported(_)) = store.peek(id).await {
        return eprintln!("{error}, so `find` does not work on it");
    }
    let peek = async |id| store.peek(id).await.expect("peek");
    assert_eq!(peek(id).await, None);
    let mut hold = expect_won(store, id, LONG).await;
    assert_eq!(peek(id).await, Some(Stored::Held(trace.clone())));
    hold.abandon().await.expect("abandon");
    assert_eq!(peek(id).await, Some(Stored::Interrupted(trace)));
    expect_interrupted(store, id).await.release().await.expect("release");
    for record in [10, 100_000].map(|size| Bytes::from(vec![7; size])) {
        assert_eq!(
            peek(recorded(store, record.clone(), LONG).await).await,
            Some(Stored::Recorded(record))
        );
    }
    let expired = recorded(store, "old".into(), Duration::from_millis(1)).await;
    sleep(Duration::from_millis(20)).await;
    assert_eq!(peek(expired).await, None);
}

async fn records_expire(store: &dyn Store) {
    let id = recorded(store, "old".into(), SHORT).await;
    expect_record(store, id, b"old").await;
    sleep(PAST_SHORT).await;
    let Claim::Won(mut hold) = when_free(store, id).await else {
        panic!("an expired record still counts");
    };
    hold.complete("new".into(), LONG).await.expect("complete");
    expect_record(store, id, b"new").await;
}

async fn traces_expire(store: &dyn Store) {
    let (released, renewed) = (abandoned(store, SHORT).await, abandoned(store, SHORT).await);
    expect_interrupted(store, released).await.release().await.expect("release");
    expect_interrupted(store, renewed).await.abandon().await.expect("abandon");
    sleep(PAST_SHORT).await;
    let claim = when_free(store, released).await;
    assert!(matches!(claim, Claim::Won(_)), "release prolonged a trace: {claim:?}");
    expect_interrupted(store, renewed).await;
}

async fn a_live_claim_outlasts_its_ttl(store: &dyn Store) {
    let id = fresh_id();
    let mut hold = expect_won(store, id, SHORT).await;
    sleep(PAST_SHORT).await;
    expect_busy(store, id).await;
    hold.complete("late".into(), SHORT).await.expect("complete");
    expect_record(store, id, b"late").await;
}

async fn one_of_many_racers_wins(handles: &Handles) {
    let mut ids: Vec<_> = (0..25).map(|_| fresh_id()).collect();
    for _ in 0..25 {
        ids.push(abandoned(&*handles[0], LONG).await);
    }
    let (count, wins) = (ids.len(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&wins);
    race(handles, async move |store| {
        for &id in &ids {
            match when_free(store, id).await {
                Claim::Won(mut hold) | Claim::Interrupted { mut hold, .. } => {
                    counter.fetch_add(1, SeqCst);
                    hold.complete("first".into(), LONG).await.expect("complete");
                }
                _ => expect_record(store, id, b"first").await,
            }
        }
    })
    .await;
    assert_eq!(wins.load(SeqCst), count, "each id has exactly one winner");
}

async fn holders_never_overlap(handles: &Handles) {
    let (id, holders) = (fresh_id(), Arc::new(AtomicUsize::new(0)));
    race(handles, async move |store| {
        for _ in 0..300 {
            match store.claim(id, b"", LONG).await.expect("claim") {
                Claim::Won(mut hold) => {
                    assert_eq!(holders.fetch_add(1, SeqCst), 0, "two holders at once");
                    std::thread::sleep(Duration::from_micros(100));
                    holders.fetch_sub(1, SeqCst);
                    hold.release().await.expect("release");
                }
                Claim::Busy => {}
                other => panic!("an id that was only ever released is {other:?}"),
            }
        }
    })
    .await;
}

/// Runs `racer` on six threads at once.
async fn race(handles: &Handles, racer: impl AsyncFn(&dyn Store) + Send + Sync + 'static) {
    const THREADS: usize = 6;
    let (racer, barrier) = (Arc::new(racer), Arc::new(Barrier::new(THREADS)));
    let threads = (0..THREADS).map(|index| {
        let (store, racer, barrier) =
            (Arc::clone(&handles[index % 2]), Arc::clone(&racer), Arc::clone(&barrier));
        // The caller's runtime drives the I/O, so that pooled connections outlive the racers.
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || {
            barrier.wait();
            runtime.block_on(racer(&*store));
        })
    });
    for result in join_all(threads).await {
        result.expect("a racer failed");
    }
}

fn fresh_id() -> RecordId {
    RecordId::from(rand::random::<[u8; 32]>())
}

async fn recorded(store: &dyn Store, record: Bytes, ttl: Duration) -> RecordId {
    let id = fresh_id();
    expect_won(store, id, LONG).await.complete(record, ttl).await.expect("complete");
    id
}

async fn abandoned(store: &dyn Store, ttl: Duration) -> RecordId {
    let id = fresh_id();
    expect_won(store, id, ttl).await.abandon().await.expect("abandon");
    id
}

async fn when_free(store: &dyn Store, id: RecordId) -> Claim {
    let started = Instant::now();
    loop {
        match store.claim(id, b"later", LONG).await.expect("claim") {
            Claim::Busy => assert!(started.elapsed().as_secs() < 60, "the id stays busy"),
            claim => return claim,
        }
        sleep(Duration::from_millis(2)).await;
    }
}

async fn expect_won(store: &dyn Store, id: RecordId, ttl: Duration) -> Box<dyn Hold> {
    match store.claim(id, b"first\0\xff", ttl).await.expect("claim") {
        Claim::Won(hold) => hold,
        other => panic!("an unused id is {other:?}"),
    }
}

async fn expect_interrupted(store: &dyn Store, id: RecordId) -> Box<dyn Hold> {
    match store.claim(id, b"later", LONG).await.expect("claim") {
        Claim::Interrupted { hold, trace } if trace == b"first\0\xff"[..] => hold,
        other => panic!("an abandoned id is {other:?}, or lost its first trace"),
    }
}

async fn expect_busy(store: &dyn Store, id: RecordId) {
    let claim = store.claim(id, b"later", LONG).await.expect("claim");
    assert!(matches!(claim, Claim::Busy), "a held id is {claim:?}");
}

async fn expect_record(store: &dyn Store, id: RecordId, expected: &[u8]) {
    match store.claim(id, b"later", LONG).await.expect("claim") {
        Claim::Recorded(record) => assert!(record == expected, "the record changed"),
        other => panic!("a recorded id is {other:?}"),
    }
}
