//! Requests that overlap, and attempts that do not finish.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use actix_web_idempotency::Fallback;
use futures_util::future::join_all;
use log::Level;
use tokio::io::AsyncReadExt;

use crate::support::{Server, Setup, Spelling, Spy, logs, pause, reset, shop};

everywhere!(
    duplicates_wait_and_replay,
    after_a_release_one_waiter_runs,
    a_wait_that_runs_out_is_refused_or_executed,
    the_handler_outlives_its_client,
    an_interrupted_attempt_is_recovered,
    an_interrupted_attempt_can_be_refused,
    an_unfinished_upload_leaves_the_key_usable,
);

async fn duplicates_wait_and_replay(setup: Setup) {
    let shop = setup.start();
    let replies = join_all((0..24).map(|_| shop.order("k").doing("sleep=100").into_future())).await;
    assert_eq!(replies.iter().filter(|reply| !reply.is_replay()).count(), 1);
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
    assert_eq!(shop.runs().await, 1);
}

async fn after_a_release_one_waiter_runs(setup: Setup) {
    let shop = setup.start();
    let first = shop.hold(shop.order("k").doing("status=429")).await;
    let waiters = tokio::spawn(join_all((0..8).map(|_| shop.order("k").into_future())));
    pause(100).await;
    shop.open_gate().await;
    first.await.unwrap().unwrap().ran(429);
    let replies = waiters.await.unwrap();
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
    assert_eq!(shop.runs().await, 2);
}

async fn a_wait_that_runs_out_is_refused_or_executed(setup: Setup) {
    let shop = setup.start_with(|builder| builder.wait(Duration::ZERO));
    let first = shop.hold(shop.order("k")).await;
    let refusal = shop.order("k").header("origin", "https://app.example").await;
    assert!(
        refusal.refused(409, "request_in_progress").header("access-control-allow-origin").is_some()
    );
    assert_eq!(
        shop.order("k").body(vec![0; 5 << 20]).status_line(usize::MAX).await,
        "HTTP/1.1 409"
    );

    let eager =
        setup.start_with(|b| b.wait(Duration::from_millis(50)).when_busy(Fallback::Execute));
    assert_eq!(eager.order("k").await.ran(201).header("x-outcome"), Some("unprotected"));
    shop.open_gate().await;
    let first = first.await.unwrap().unwrap();
    eager.order("k").await.replays(&first);
    assert_eq!((shop.runs().await, eager.runs().await), (1, 1));
}

async fn the_handler_outlives_its_client(setup: Setup) {
    let shop = setup.start();
    let socket = shop.order("reset").doing("hold").write(usize::MAX).await.unwrap();
    shop.until_runs(1).await;
    reset(socket);
    assert_eq!(shop.order("timeout").doing("hold timeout=500").await.status, 504);
    let cancelled = shop.hold(shop.over_http2().order("cancelled")).await;
    cancelled.abort();
    pause(50).await;

    shop.open_gate().await;
    for key in ["reset", "timeout", "cancelled"] {
        let retry = shop.order(key).await;
        assert!(retry.status == 201 && retry.is_replay(), "{key}");
    }
    assert_eq!(shop.runs().await, 3);
}

async fn an_interrupted_attempt_is_recovered(setup: Setup) {
    let shop = setup.start();
    for (key, script) in [("a", "panic"), ("b", "status=504 disposition=Unknown"), ("c", "err=500")]
    {
        let interrupted = shop.order(key).doing(script).try_send().await;
        assert!(interrupted.is_err() || interrupted.is_ok_and(|reply| reply.status >= 500));
        shop.order(key).body("[]").await.refused(422, "key_reused");
        shop.order(key).body(vec![0; 2 << 20]).await.refused(422, "key_reused");
        shop.order(key).doing("status=500").await.recovered(500);
        let done = shop.order(key).await.recovered(201);
        shop.order(key).await.replays(&done);
        assert!(logs::has(Level::Warn, &[done.header("x-record").unwrap(), "interrupted"]));
    }
    assert_eq!(shop.order("d").doing("err=400").await.status, 400);
    shop.order("d").await.ran(201);
    assert_eq!(shop.runs().await, 11);
}

async fn an_interrupted_attempt_can_be_refused(setup: Setup) {
    let shop = setup.start_with(|builder| builder.when_interrupted(Fallback::Refuse));
    assert!(shop.order("k").doing("panic").try_send().await.is_err());
    shop.order("k").await.refused(410, "outcome_unknown");
    let refusal = shop.order("k").await.refused(410, "outcome_unknown");
    assert_eq!(shop.runs().await, 1);

    let id = refusal.json()["record_id"].as_str().unwrap().parse().unwrap();
    assert!(setup.backend.builder().build().unwrap().forget(id).await.unwrap());
    shop.order("k").await.ran(201);
}

async fn an_unfinished_upload_leaves_the_key_usable(setup: Setup) {
    let shop = setup.start();
    let upload = |key| shop.order(key).body(vec![1; 4 << 20]);
    reset(upload("early").write(1000).await.unwrap());
    upload("early").await.ran(201);

    let socket = upload("late").write(3 << 20).await.unwrap();
    shop.until_runs(2).await;
    reset(socket);
    upload("late").await.ran(201);

    // A handler that answers without reading: a refusal leaves the key usable, a success does not.
    for (key, status) in [("refused", 413), ("accepted", 202)] {
        let call = upload(key).doing(&format!("skip-body status={status}"));
        call.write(2 << 20)
            .await
            .unwrap_or_else(|error| panic!("{error}"))
            .read_u8()
            .await
            .unwrap();
    }
    upload("refused").await.ran(201);
    upload("accepted").await.refused(410, "response_not_kept");
    assert_eq!(shop.runs().await, 6);
}

#[actix_web::test]
async fn a_waiter_in_the_same_process_does_not_poll() {
    let spy = Spy::new();
    let shop = Server::shop(shop::builder().store(spy.clone()), Spelling::Data);
    let first = shop.hold(shop.order("woken")).await;
    let waiter = tokio::spawn(shop.order("woken").into_future());
    pause(500).await;
    shop.open_gate().await;
    waiter.await.unwrap().replays(&first.await.unwrap().unwrap());
    assert!(spy.claims.load(SeqCst) <= 3);
}

#[actix_web::test]
async fn a_waiter_whose_client_has_gone_does_not_run() {
    let shop = Server::shop(shop::builder().store(Spy::new()), Spelling::Data);
    let first = shop.hold(shop.order("left").doing("status=429")).await;
    assert_eq!(shop.order("left").doing("timeout=200").await.status, 504);
    shop.open_gate().await;
    first.await.unwrap().unwrap().ran(429);
    pause(100).await;
    assert_eq!(shop.runs().await, 1);
}
