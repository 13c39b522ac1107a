//! Work in several steps.

use actix_web::{App, Error, web};
use actix_web_idempotency::{Idempotent, Steps};
use log::Level;
use serde_json::Value;

use crate::support::{Api, Backend, Call, Reply, Server, Setup, Spelling, Spy, logs, pause, shop};

everywhere!(
    a_retry_goes_on_where_the_last_attempt_stopped,
    stored_values_are_guarded_as_a_response_is
);
on_stores!(
    [file, memory, redis, postgres, sqlite, mariadb]
        [they_run_side_by_side_and_end_with_their_operation]
);

fn order(shop: &Api, key: &str, script: &str) -> Call {
    shop.order(key).to("/steps").doing(script)
}

fn told(reply: &Reply) -> Vec<bool> {
    assert_eq!(reply.status, 201, "{:?}", reply.body);
    reply.json().as_array().unwrap().iter().map(|value| value[2] == true).collect()
}

fn step_key(reply: &Reply) -> Value {
    reply.json()[0][1].clone()
}

async fn a_retry_goes_on_where_the_last_attempt_stopped(setup: Setup) {
    let shop = setup.start();
    // Neither a 429 nor the handler's word frees the key.
    for (key, script) in [("error", "fail=b"), ("panic", "panic=b"), ("429", "fail=b with=429")] {
        let _ = order(&shop, key, script).try_send().await;
        order(&shop, key, "").body("[]").await.refused(422, "key_reused");
        let done = order(&shop, key, "").await;
        assert_eq!(told(&done), [false, true, false]);
        order(&shop, key, "").await.replays(&done);
    }
    let first = order(&shop, "released", "disposition=Release").await;
    assert_eq!(order(&shop, "released", "").await.body, first.body);
    assert_eq!(shop.runs().await, 3 * 4 + 3);

    // Nobody knows what an attempt without a stored step did, even two attempts later.
    order(&shop, "unknown", "skip-body").body(vec![0; 2 << 20]).status_line(1100 << 10).await;
    assert!(logs::has(Level::Error, &["step \"a\"", "upload"]));
    order(&shop, "unknown", "fail=a").await.ran(502);
    assert_eq!(told(&order(&shop, "unknown", "").await), [true; 3]);
}

async fn stored_values_are_guarded_as_a_response_is(setup: Setup) {
    let shop = setup.start_with(|builder| builder.scope(|_| Some("all")));
    let upload = |last| [vec![7; 2 << 20], vec![last]].concat();
    order(&shop, "k", "fail=c").body(upload(1)).await.ran(502);
    order(&shop, "k", "").body(upload(1)).user("bob").await.refused(403, "credentials_changed");
    order(&shop, "k", "").body(upload(2)).await.refused(422, "key_reused");
    order(&shop, "k", "").await.refused(422, "key_reused");
    // Nor is another upload's answer recorded over them, if it comes before any step.
    order(&shop, "k", "steps=").body(upload(2)).await.ran(201);
    assert_eq!(told(&order(&shop, "k", "").body(upload(1)).await), [false, false, true]);

    let by_body = setup.start_with(|builder| builder.key_from(|_, _| Some("event")));
    order(&by_body, "k", "fail=b").await.ran(502);
    order(&by_body, "k", "").body("[]").await.refused(422, "key_reused");
    assert_eq!((shop.runs().await, by_body.runs().await), (4, 2));
}

async fn they_run_side_by_side_and_end_with_their_operation(backend: Backend) {
    let (shop, brief) = (backend.shop(), Server::shop(backend.builder().ttl(1), Spelling::Data));
    let together = tokio::spawn(order(&shop, "k", "together hold status=500").into_future());
    shop.until_runs(3).await;
    shop.open_gate().await;
    let first = together.await.unwrap();
    assert_eq!(order(&shop, "k", "status=500").await.body, first.body);
    assert!(
        backend
            .builder()
            .build()
            .unwrap()
            .forget(first.header("x-record").unwrap().parse().unwrap())
            .await
            .unwrap()
    );
    assert_eq!(told(&order(&shop, "k", "").await), [false; 3]);
    assert_eq!(shop.runs().await, 6);

    order(&brief, "brief", "fail=c").await.ran(502);
    pause(1100).await;
    assert_eq!(told(&order(&brief, "brief", "").await), [false; 3]);
    assert_eq!(brief.runs().await, 6);
}

#[cfg(any(feature = "redis", feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod on_a_lease {
    use rustix::process::Signal;

    use super::*;

    on_stores!(
        [redis, postgres, sqlite, mysql][a_holder_that_lost_its_claim_starts_no_further_step]
    );

    async fn a_holder_that_lost_its_claim_starts_no_further_step(backend: Backend) {
        let (frozen, next) = (backend.process(&[]).await, backend.shop());
        let stale = tokio::spawn(order(&frozen, "k", "hold=a").into_future());
        frozen.until_runs(1).await;
        frozen.signal(Signal::STOP);
        let second = order(&next, "k", "status=500").await;
        frozen.signal(Signal::CONT);
        frozen.open_gate().await;
        assert_eq!((stale.await.unwrap().status, frozen.runs().await), (503, 1));
        assert_eq!(order(&next, "k", "").await.body, second.body);
    }
}

#[actix_web::test]
async fn a_steps_key_is_derived_or_else_random() {
    let shop = Backend::memory().await.shop();
    let first = order(&shop, "k", "").await;
    assert_eq!(step_key(&order(&Backend::memory().await.shop(), "k", "").await), step_key(&first));
    for call in [shop.unkeyed().to("/steps"), order(&shop, "k", "").without("authorization")] {
        assert_ne!(step_key(&call.clone().await.ran(201)), step_key(&call.await.ran(201)));
    }
}

#[actix_web::test]
async fn mistakes_are_errors_that_name_the_step() {
    let backend = Backend::memory().await;
    let shop = backend.shop();
    order(&shop, "twice", "steps=a,a").await.ran(500);
    assert!(logs::has(Level::Error, &["step \"a\"", "twice"]) && shop.runs().await == 1);
    order(&Server::shop(backend.builder().max_response_size(10), Spelling::Data), "large", "")
        .await
        .ran(500);
    assert!(logs::has(Level::Error, &["step \"a\"", "max_response_size"]));

    order(&shop, "k", "fail=b").await.ran(502);
    let builder = backend.builder();
    let next_release = Server::of(move || {
        let changed = async |steps: Steps| {
            let number: u32 = steps
                .run("a", async |_| -> Result<_, Error> { panic!("a finished step ran again") })
                .await?;
            Ok::<_, Error>(web::Json(number))
        };
        (App::new().service(web::resource("/steps").app_data(Idempotent).to(changed)))
            .wrap(builder.clone())
            .wrap(actix_web::middleware::from_fn(shop::authenticate))
    });
    let failed = order(&next_release, "k", "").await.ran(500);
    assert!(
        logs::has(Level::Error, &["step \"a\"", "no longer fits", "u32"])
            && !failed.body.ends_with(b"u32")
    );
    assert_eq!(told(&order(&shop, "k", "").await), [false, true, false]);
}

#[actix_web::test]
async fn steps_that_are_not_protected_say_so() {
    let builder = Backend::memory().await.builder();
    let route = || web::resource("/steps").to(async |_: Steps| "");
    Server::of(move || App::new().service(route().app_data(Idempotent)))
        .order("k")
        .to("/steps")
        .await;
    Server::of(move || App::new().service(route()).wrap(builder.clone()))
        .order("k")
        .to("/steps")
        .await;
    for fault in ["no `Idempotency` is wrapped", "no `Idempotent` marker"] {
        assert!(logs::has(Level::Error, &["/steps", "`Steps`", fault]));
    }
}

#[actix_web::test]
async fn a_step_that_is_no_longer_polled_holds_up_no_other() {
    let backend = Backend::file().await;
    let builder = backend.builder().scope(|_| Some("all"));
    let shop = Server::of(move || {
        let handler = async |steps: Steps| {
            let mut forgotten = Box::pin(steps.run("a", async |_| Ok::<_, Error>(())));
            assert!(futures_util::FutureExt::now_or_never(&mut forgotten).is_none());
            Ok::<_, Error>(steps.run("b", async |_| Ok::<_, Error>("done".to_owned())).await?)
        };
        App::new()
            .service(web::resource("/steps").app_data(Idempotent).to(handler))
            .wrap(builder.clone())
    });
    assert_eq!(order(&shop, "k", "").await.body, "done");
}

#[actix_web::test]
async fn a_step_is_two_writes_on_a_store_that_has_them() {
    let spy = Spy::new();
    let shop = Server::shop(shop::builder().store(spy.clone()), Spelling::Data);
    order(&shop, "k", "").await.ran(201);
    shop.order("k").await.ran(201);
    assert_eq!(spy.checkpoints.load(std::sync::atomic::Ordering::SeqCst), 6);

    let old =
        Server::shop(shop::builder().store(crate::support::OldStore::default()), Spelling::Data);
    order(&old, "k", "").await.ran(500);
    assert!(
        logs::has(Level::Error, &["does not implement `Hold::checkpoint`"])
            && old.runs().await == 0
    );
}

#[cfg(feature = "postgres")]
#[actix_web::test]
async fn steps_with_tx_are_pointed_to_a_receipt() {
    let backend = Backend::postgres().await;
    let shop = backend.shop();
    for call in [shop.order("k"), shop.unkeyed()] {
        call.to("/tx/steps").await.ran(500);
    }
    assert!(logs::has(Level::Error, &["both `Steps` and `Tx`", "`Receipt`"]));
}
