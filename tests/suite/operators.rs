//! Answers for support, probes and metrics.

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};

use actix_web::{body::to_bytes, http::Method};
use actix_web_idempotency::OperationState;

use crate::support::{Backend, OldStore, Server, Setup, Spelling, Spy, shop};

everywhere!(find_tells_where_an_operation_stands);

async fn find_tells_where_an_operation_stands(setup: Setup) {
    let (shop, idempotency) = (setup.start(), setup.backend.builder().build().unwrap());
    idempotency.ping().await.unwrap();
    let find = async || idempotency.find("ann", Method::POST, "/steps", "k").await.unwrap();
    assert!(find().await.is_none());

    let first = tokio::spawn(shop.order("k").to("/steps").doing("hold=b fail=c").into_future());
    shop.until_runs(2).await;
    let running = find().await.unwrap();
    assert!(running.state() == OperationState::Running && running.steps() == ["a"]);
    shop.open_gate().await;
    let id = first.await.unwrap().header("x-record").unwrap().to_owned();
    let interrupted = find().await.unwrap();
    assert!(
        interrupted.state() == OperationState::Interrupted && interrupted.steps() == ["a", "b"]
    );
    assert!(interrupted.record_id().to_string() == id && interrupted.response().is_none());

    let reply = shop.order("k").to("/steps").doing("size=100000").await.ran(201);
    let done = find().await.unwrap();
    assert_eq!((done.state(), done.status().unwrap().as_u16()), (OperationState::Done, 201));
    assert_eq!(to_bytes(done.response().unwrap().into_body()).await.unwrap(), reply.body);
    assert!(idempotency.find("bob", "POST", "/steps", "k").await.unwrap().is_none());
    assert!(idempotency.forget(done.record_id()).await.unwrap() && find().await.is_none());

    shop.order("k").to("/orders/7/pay").doing("as=events").await.ran(201);
    let not_kept = idempotency.find("ann", "post", "/orders/{id}/pay", "k").await.unwrap().unwrap();
    assert!(not_kept.response().is_none() && not_kept.status().unwrap() == 201);
    shop.order("k").to("/w/action").await.ran(201);
    let pattern = if setup.spelling == Spelling::Data { "/w/{id}" } else { "/w/action" };
    assert!(idempotency.find("ann", "POST", pattern, "k").await.unwrap().is_some());
}

#[actix_web::test]
async fn ping_fails_with_the_store_and_find_says_what_an_old_one_lacks() {
    let spy = Spy::new();
    spy.is_down.store(true, SeqCst);
    assert!(shop::builder().store(spy).build().unwrap().ping().await.is_err());

    let old = shop::builder().store(OldStore::default()).build().unwrap();
    old.ping().await.unwrap();
    assert!(
        old.find("ann", "POST", "/", "k").await.unwrap_err().to_string().contains("`Store::peek`")
    );
}

#[actix_web::test]
async fn an_outcome_has_labels() {
    for spelling in [Spelling::Data, Spelling::Wrap] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&seen);
        let builder = Backend::memory().await.builder().observe(move |outcome| {
            sink.lock().unwrap().push((
                outcome.method().as_str(),
                outcome.route(),
                outcome.status().map(u16::from),
            ));
        });
        let shop = Server::shop(builder, spelling);
        let pay = shop.order("k").method("PUT").to("/orders/7/pay");
        for call in [
            pay.clone(),
            pay,
            shop.order("a b"),
            shop.unkeyed().to("/strict"),
            shop.order("k").to("/nowhere"),
            shop.order("k").doing("err=502"),
        ] {
            call.await;
        }
        assert_eq!(
            *seen.lock().unwrap(),
            [
                ("PUT", Some("/orders/{id}/pay"), Some(201)),
                ("PUT", Some("/orders/{id}/pay"), Some(201)),
                ("POST", Some("/orders"), Some(400)),
                ("POST", Some("/strict"), Some(400)),
                ("POST", None, Some(404)),
                ("POST", Some("/orders"), Some(502)),
            ]
        );
    }
}
