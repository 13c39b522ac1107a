//! The stores that hold claims by lease.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web_idempotency::{RecordId, store::Claim};
use futures_util::{StreamExt, future::join_all, stream};
use rustix::process::Signal;

use crate::support::{Backend, Fault, Proxy, Server, Spelling, services::Service, shop, until};

on_stores!([redis, postgres, sqlite, mariadb, mysql] [
    a_holder_that_lost_its_lease_leaves_its_successor_alone,
    five_thousand_slow_holders_keep_their_leases,
    a_lease_too_short_stops_the_start,
]);

mod across_a_network {
    use super::{
        a_claim_whose_reply_is_lost_recognises_itself,
        a_restart_under_load_gives_503s_and_then_recovers,
        a_silent_server_is_refused_in_time_and_leaves_no_trace,
    };

    on_stores!([redis, postgres, mariadb, mysql] [
        a_claim_whose_reply_is_lost_recognises_itself,
        a_silent_server_is_refused_in_time_and_leaves_no_trace,
        a_restart_under_load_gives_503s_and_then_recovers,
    ]);
}

/// The same server through a proxy, which applies `fault` to each claim for which `is_due`.
async fn through_proxy(
    backend: &Backend,
    fault: fn() -> Fault,
    is_due: impl Fn() -> bool + Send + Sync + 'static,
) -> Server {
    let address = Service::of(backend).address;
    // The claim's TTL of a day, as Redis gets it; its statement for MySQL; an array of bigints for Postgres.
    let marks: [&[u8]; 3] =
        [b"0000086400000", b"AS standing", &[0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 20]];
    let marks = marks.map(<[u8]>::to_vec);
    let is_claim =
        move |bytes: &[u8]| marks.iter().any(|mark| bytes.windows(mark.len()).any(|w| w == mark));
    let proxy = Proxy::to(
        address,
        move |bytes| if is_claim(bytes) && is_due() { fault() } else { Fault::None },
    )
    .await;
    let place = backend.place.replace(&address.to_string(), &proxy.address.to_string());
    let place =
        if place.starts_with("mysql") { format!("{place}?ssl-mode=disabled") } else { place };
    Backend::at(place, Arc::new(())).await.shop()
}

async fn a_holder_that_lost_its_lease_leaves_its_successor_alone(backend: Backend) {
    let (frozen, next) = (backend.process(&[]).await, backend.shop());
    let mut stale = Vec::new();
    for (key, script) in [("done", ""), ("running", ""), ("released", "status=429")] {
        stale.push(frozen.hold(frozen.order(key).doing(script)).await);
    }
    frozen.signal(Signal::STOP);
    let done = next.order("done").await.recovered(201);
    let successors =
        [next.hold(next.order("running")).await, next.hold(next.order("released")).await];

    frozen.signal(Signal::CONT);
    frozen.open_gate().await;
    let outcomes = join_all(stale)
        .await
        .into_iter()
        .map(|reply| reply.unwrap().unwrap().header("x-outcome").unwrap().to_owned());
    assert_eq!(Vec::from_iter(outcomes), ["record_failed", "record_failed", "released"]);
    next.open_gate().await;
    frozen.order("done").await.replays(&done);
    for (key, successor) in ["running", "released"].into_iter().zip(successors) {
        let successor = successor.await.unwrap().unwrap().recovered(201);
        frozen.order(key).await.replays(&successor);
    }
}

async fn a_claim_whose_reply_is_lost_recognises_itself(backend: Backend) {
    for (key, fault) in
        [("closed", (|| Fault::DropResponse) as fn() -> Fault), ("silent", || Fault::Silence)]
    {
        let is_armed = Arc::new(AtomicBool::new(true));
        let trigger = Arc::clone(&is_armed);
        let shop = through_proxy(&backend, fault, move || trigger.swap(false, SeqCst)).await;
        shop.order(key).doing("disposition=Unknown").await.ran(201);
        assert!(!is_armed.swap(true, SeqCst), "no reply was lost");
        let first = shop.order(key).await.recovered(201);
        shop.order(key).await.replays(&first);
        assert!(!is_armed.load(SeqCst) && shop.runs().await == 2);
    }
}

async fn a_silent_server_is_refused_in_time_and_leaves_no_trace(backend: Backend) {
    let shop = through_proxy(&backend, || Fault::Silence, || true).await;
    shop.order("k").await.refused(503, "store_unavailable");
    assert_eq!(shop.runs().await, 0);
    // The server did grant that claim, for longer than this request waits.
    backend.shop().order("k").await.ran(201);
}

async fn five_thousand_slow_holders_keep_their_leases(backend: Backend) {
    const COUNT: usize = 5000;
    let lease = Duration::from_secs(3);
    let builder = shop::builder().store(shop::open_store(&backend.place, lease).await);
    let shop = Server::shop(builder, Spelling::Data);
    // HTTP/2 needs no socket for each request.
    let (clients, mut replies) = (Vec::from_iter((0..50).map(|_| shop.over_http2())), Vec::new());
    for index in 0..COUNT {
        replies.push(tokio::spawn(
            clients[index / 100].order(&index.to_string()).doing("hold").into_future(),
        ));
        if index % 100 == 99 {
            shop.until_runs(index as u64 + 1).await;
        }
    }
    tokio::time::sleep(2 * lease).await;

    let rival = Server::shop(backend.builder().wait(Duration::ZERO), Spelling::Data);
    let challenge = async |index: usize| {
        drop(rival.order(&index.to_string()).await.refused(409, "request_in_progress"))
    };
    stream::iter(0..COUNT).for_each_concurrent(8, challenge).await;
    shop.open_gate().await;
    assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 201));
    assert_eq!((shop.runs().await, rival.runs().await), (COUNT as u64, 0));
}

async fn a_restart_under_load_gives_503s_and_then_recovers(backend: Backend) {
    let (shop, service) = (backend.shop(), Service::of(&backend));
    let held = shop.hold(shop.order("held")).await;
    let (made, refused, is_over) = (Cell::new(0), Cell::new(0), Cell::new(false));
    let load = async |lane| {
        for index in (0..100_000).take_while(|_| !is_over.get()) {
            match shop.order(&format!("{lane}-{index}")).await.status {
                201 => made.set(made.get() + 1),
                503 => refused.set(refused.get() + 1),
                other => panic!("{other}"),
            }
        }
    };
    let restart = async {
        until("orders are made", async || made.get() > 20).await;
        service.stop();
        shop.open_gate().await;
        let held = held.await.unwrap().unwrap().ran(201);
        until("orders are refused", async || refused.get() > 0).await;
        service.start().await;
        let before = made.get();
        until("orders are made again", async || made.get() > before + 20).await;
        is_over.set(true);
        held
    };
    let (held, _) = tokio::join!(restart, join_all((0..4).map(load)));
    shop.order("held").settled().await.replays(&held);
    assert_eq!(shop.runs().await, made.get() + 1);
}

async fn a_lease_too_short_stops_the_start(backend: Backend) {
    let store = shop::open_store(&backend.place, Duration::ZERO).await;
    assert!(shop::builder().store(store).build().unwrap_err().to_string().contains("`lease`"));
    let store = shop::open_store(&backend.place, Duration::MAX).await;
    assert!(matches!(
        store.claim(RecordId::from([0; 32]), b"", Duration::MAX).await,
        Ok(Claim::Won(_))
    ));
}
