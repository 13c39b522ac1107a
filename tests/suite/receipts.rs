//! `Receipt` on each SQL store, used rightly and wrongly.

use std::time::{Duration, SystemTime};

use actix_web::{App, middleware::from_fn, web};
use actix_web_idempotency::{Idempotent, Issued, Receipt, ReceiptError};
use futures_util::future::join_all;
use log::Level;
use rustix::process::Signal;

use crate::support::{
    Backend, Call, Reply, Server, Spelling, logs, pause,
    shop::{self, Database},
    until,
};

on_stores!([postgres, sqlite, mariadb, mysql] [
    the_record_commits_with_the_order,
    a_statement_that_did_not_commit_changes_nothing,
    the_record_stands_whatever_the_handler_does_next,
    the_statement_fails_for_anyone_but_the_holder,
    what_cannot_be_recorded_is_not_issued,
    a_long_transaction_makes_others_wait,
    a_holder_frozen_before_its_commit_harms_no_other_key,
    a_record_lives_for_its_ttl_and_at_most_a_thousandth_more,
    expired_rows_are_deleted,
]);

pub(crate) struct Orders(Database);

impl Orders {
    pub(crate) async fn create(backend: &Backend) -> Self {
        let database = Database::connect(&backend.place).await;
        database.run(Database::ORDERS).await;
        Self(database)
    }

    /// Those made since the last call.
    pub(crate) async fn take(&self) -> Vec<(i64, String)> {
        let orders = self.0.pairs("SELECT id, name FROM receipted").await;
        self.0.run("DELETE FROM receipted").await;
        orders
    }

    pub(crate) async fn are_only(&self, reply: &Reply) {
        let ids = Vec::from_iter(self.take().await.into_iter().map(|(id, _)| id));
        assert_eq!(ids, [reply.json()["id"].as_i64().unwrap()]);
    }
}

pub(crate) async fn with_database(shop: Server, url: &str) -> Server {
    assert!(shop.state.database.set(Database::connect(url).await).is_ok());
    shop
}

async fn start(backend: &Backend) -> (Server, Orders) {
    (with_database(backend.shop(), &backend.place).await, Orders::create(backend).await)
}

fn order(shop: &Server, script: &str) -> Call {
    shop.order(&format!("k-{}", script.replace(' ', "-"))).to("/receipt").doing(script)
}

async fn the_record_commits_with_the_order(backend: Backend) {
    let orders = Orders::create(&backend).await;
    for spelling in [Spelling::Data, Spelling::Wrap] {
        // The record is the response as issued, whatever this would say.
        let builder = backend.builder().record_if(|_| false);
        let shop = with_database(Server::shop(builder, spelling), &backend.place).await;
        for script in ["", "status=402", "serializable", "receipt=retry", "size=1000000"] {
            let call = order(&shop, script).user(&format!("{spelling:?}"));
            let first = call.clone().await;
            assert_eq!(
                (first.header("x-outcome"), first.header("set-cookie")),
                (Some("recorded"), Some("session=1")),
                "{:?}",
                first.body
            );
            call.await.replays(&first);
            orders.are_only(&first).await;
        }
        for unprotected in [shop.unkeyed(), shop.order("k").without("authorization")] {
            orders.are_only(&unprotected.to("/receipt").await.ran(201)).await;
        }
        assert_eq!(shop.runs().await, 7);
    }
}

async fn a_statement_that_did_not_commit_changes_nothing(backend: Backend) {
    let (shop, orders) = start(&backend).await;
    let first = order(&shop, "receipt=skip").await.ran(201);
    order(&shop, "receipt=skip").await.replays(&first);
    orders.are_only(&first).await;

    let rolled_back = order(&shop, "receipt=roll-back then=fail");
    rolled_back.clone().await.ran(500);
    orders.are_only(&rolled_back.doing("").await.recovered(201)).await;
    let refused = order(&shop, "receipt=roll-back status=429");
    refused.clone().await.ran(429);
    orders.are_only(&refused.doing("").await.ran(201)).await;
}

async fn the_record_stands_whatever_the_handler_does_next(backend: Backend) {
    let (shop, orders) = start(&backend).await;
    for script in ["then=fail", "then=panic", "err=400", "disposition=Release"] {
        let _ = order(&shop, script).try_send().await;
        pause(200).await;
        let retry = order(&shop, script).doing("").await;
        assert!(retry.status == 201 && retry.is_replay(), "{script}");
        orders.are_only(&retry).await;
    }
    assert_eq!(shop.runs().await, 4);
}

async fn the_statement_fails_for_anyone_but_the_holder(backend: Backend) {
    let (next, orders) = start(&backend).await;
    let frozen = backend.process(&[("DATABASE", &backend.place)]).await;
    let stale = frozen.hold(frozen.order("k").to("/receipt")).await;
    let unchallenged = frozen.hold(frozen.order("alone").to("/receipt")).await;
    frozen.signal(Signal::STOP);
    let second = next.order("k").to("/receipt").await.recovered(201);
    orders.are_only(&second).await;
    frozen.signal(Signal::CONT);
    frozen.open_gate().await;
    let stale = stale.await.unwrap().unwrap().ran(500);
    assert!(String::from_utf8_lossy(&stale.body).contains("the_claim_is_lost"), "{:?}", stale.body);
    next.order("k").to("/receipt").await.replays(&second);
    // Its lease has ended too, but nobody else wanted the key.
    orders.are_only(&unchallenged.await.unwrap().unwrap().ran(201)).await;

    // Another database, even one with the store's table.
    let place = format!("{}2", backend.place);
    if !place.starts_with("sqlite") {
        orders.0.run(&format!("CREATE DATABASE {}", place.rsplit('/').next().unwrap())).await;
    }
    let elsewhere = Backend::at(place, backend.owner.clone()).await;
    let other_orders = Orders::create(&elsewhere).await;
    let confused = with_database(backend.shop(), &elsewhere.place).await;
    confused.order("l").to("/receipt").await.ran(500);
    assert!(other_orders.take().await.is_empty());
}

async fn what_cannot_be_recorded_is_not_issued(backend: Backend) {
    let (shop, orders) = start(&backend).await;
    for (script, cause) in [("as=stream", "stream"), ("size=4194305", "max_response_size")] {
        order(&shop, script).await.ran(500);
        assert!(logs::has(Level::Error, &["receipt", cause]));
    }
    let upload = |script| order(&shop, script).body(vec![0; 2 << 20]);
    assert_eq!(upload("skip-body").status_line(1100 << 10).await, "HTTP/1.1 500");
    assert!(logs::has(Level::Error, &["receipt", "upload"]) && orders.take().await.is_empty());
    let first = upload("").await.ran(201);
    upload("").await.replays(&first);
}

async fn a_long_transaction_makes_others_wait(backend: Backend) {
    let (shop, _orders) = start(&backend).await;
    let old = order(&shop, "").await.ran(201);
    let large = order(&shop, "size=100000").await.ran(201);
    let slow = tokio::spawn(order(&shop, "receipt=linger").into_future());
    shop.until_runs(3).await;
    pause(200).await;
    order(&shop, "").await.replays(&old);
    order(&shop, "size=100000").await.replays(&large);
    assert!(!slow.is_finished());
    let replies =
        join_all([order(&shop, "receipt=linger"), shop.order("new")].map(Call::into_future)).await;
    replies[0].clone().replays(&slow.await.unwrap().ran(201));
    replies[1].clone().ran(201);
}

async fn a_holder_frozen_before_its_commit_harms_no_other_key(backend: Backend) {
    let (shop, orders) = start(&backend).await;
    let frozen = backend.process(&[("DATABASE", &backend.place)]).await;
    let first =
        tokio::spawn(frozen.order("k").to("/receipt").doing("receipt=linger").into_future());
    frozen.until_runs(1).await;
    pause(500).await;
    frozen.signal(Signal::STOP);
    let retry = actix_web::rt::spawn(shop.order("k").to("/receipt").settled());
    pause(1500).await;
    // SQLite has one writer, which is the frozen one.
    for key in (0..20).filter(|_| !backend.place.starts_with("sqlite")) {
        assert_eq!(shop.order(&key.to_string()).await.header("x-outcome"), Some("recorded"));
    }
    frozen.signal(Signal::CONT);
    first.await.unwrap();
    orders.are_only(&retry.await.unwrap()).await;
}

async fn a_record_lives_for_its_ttl_and_at_most_a_thousandth_more(backend: Backend) {
    let orders = Orders::create(&backend).await;
    let (expiry, age_by_an_hour) = match backend.place.starts_with("postgres") {
        true => (
            "SELECT (extract(epoch FROM expires_at) * 1000)::int8, 'ms' FROM idempotency_records",
            "UPDATE idempotency_records SET expires_at = expires_at - interval '1 hour'",
        ),
        false => (
            "SELECT expires_at, 'ms' FROM idempotency_records",
            "UPDATE idempotency_records SET expires_at = expires_at - 3600000",
        ),
    };
    let (day, now) = (86_400, || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    let cases = [
        (day, day, false),
        (day, day, true),
        (day, 7 * day, false),
        (7 * day, day, false),
        (100, 100, false),
    ];
    for (claimed_for, ttl, has_stalled) in cases {
        for script in ["", "receipt=skip"] {
            let builder = backend.builder().ttl(claimed_for);
            let shop = Server::of(move || {
                let route = web::resource("/receipt")
                    .app_data(Idempotent.ttl(ttl))
                    .to(shop::order_with_receipt);
                App::new().wrap(builder.clone()).wrap(from_fn(shop::authenticate)).service(route)
            });
            let (shop, ttl) = (with_database(shop, &backend.place).await, ttl as i64 * 1000);
            let held = shop.hold(order(&shop, script)).await;
            if has_stalled {
                orders.0.run(age_by_an_hour).await;
            }
            pause(50).await;
            let before = now();
            shop.open_gate().await;
            held.await.unwrap().unwrap().ran(201);
            let end = orders.0.pairs(expiry).await[0].0;
            let allowed = before + ttl - 1..=now() + ttl + ttl / 1000;
            assert!(allowed.contains(&end), "{claimed_for} {ttl} {has_stalled} {script}");
            orders.0.run("DELETE FROM idempotency_records").await;
        }
    }
}

async fn expired_rows_are_deleted(backend: Backend) {
    let (shop, orders) = start(&backend).await;
    let kept = shop.order("kept").await.ran(201);
    let brief = Server::shop(backend.builder().ttl(Duration::from_millis(1)), Spelling::Data);
    join_all((0..50).map(|key| brief.order(&key.to_string()).into_future())).await;
    let rows =
        async || orders.0.pairs("SELECT count(*), 'rows' FROM idempotency_records").await[0].0;
    until("only the live row is left", async || rows().await == 1).await;
    shop.order("kept").await.replays(&kept);
}

#[actix_web::test]
async fn on_another_store_it_explains_itself() {
    let shop = Server::shop(shop::builder().store(Backend::memory().await.store), Spelling::Data);
    for call in [shop.order("k"), shop.unkeyed()] {
        assert_eq!(call.to("/receipt").await.status, 500);
    }
    assert!(logs::has(Level::Error, &["`Receipt`", "SqliteStore", "memory store"]));

    fn can_go_to_another_thread<T: Send + 'static>() {}
    can_go_to_another_thread::<(Receipt, Issued, ReceiptError)>();
}
