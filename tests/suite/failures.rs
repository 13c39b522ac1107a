//! What the middleware does when a store fails.

use std::sync::atomic::Ordering::SeqCst;

use actix_web_idempotency::{Fallback, store::MemoryStore};
use log::Level;

use crate::support::{Server, Spelling, Spy, logs, pause, shop};

#[actix_web::test]
async fn a_store_that_is_down_refuses_and_tells_nothing() {
    for spelling in [Spelling::Data, Spelling::Wrap] {
        let spy = Spy::new();
        let shop = Server::shop(shop::builder().store(spy.clone()), spelling);
        spy.is_down.store(true, SeqCst);
        let refusal = shop.order("k").await.refused(503, "store_unavailable");
        assert!(!refusal.json().to_string().contains("secret-host"));
        assert!(logs::has(Level::Error, &[refusal.header("x-record").unwrap(), "secret-host"]));
        assert_eq!(
            shop.order("k").body(vec![0; 5 << 20]).status_line(usize::MAX).await,
            "HTTP/1.1 503"
        );
        assert_eq!(shop.runs().await, 0);
        shop.unkeyed().await.ran(201);

        let eager = shop::builder().store(spy.clone()).when_store_fails(Fallback::Execute);
        Server::shop(eager, spelling).order("k").await.ran(201);
        spy.is_down.store(false, SeqCst);
        shop.order("k").await.ran(201);
    }
}

#[actix_web::test]
async fn a_full_memory_store_refuses_new_keys_and_evicts_nothing() {
    let shop = Server::shop(
        shop::builder().store(MemoryStore::isolated().max_size(50_000)),
        Spelling::Data,
    );
    let mut kept = Vec::new();
    for index in 0..5 {
        kept.push(shop.order(&index.to_string()).doing("size=5000").await.ran(201));
    }
    shop.order("large").to("/brief").doing("size=50000").await.ran(201);
    shop.order("new").await.refused(503, "store_unavailable");
    for (index, first) in kept.iter().enumerate() {
        shop.order(&index.to_string()).await.replays(first);
    }
    pause(1100).await;
    shop.order("new").await.ran(201);
    assert_eq!(shop.runs().await, 7);
}
