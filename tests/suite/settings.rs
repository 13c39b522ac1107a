//! The builder's settings, and what handlers and operators are told.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use actix_web::{App, HttpResponse, http::header::HeaderName, test, web};
use actix_web_idempotency::{
    BuildError, Builder, IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED, IDEMPOTENT_REPLAYED,
    IdempotencyKey, Idempotent, Outcome, OutcomeKind, store::MemoryStore,
};
use log::Level;
use serde_json::{Value, json};

use crate::support::{Process, Server, Spelling, logs, pause, reset, shop, test_server, until};

fn builder() -> Builder {
    shop::builder().store(MemoryStore::isolated())
}

fn both_spellings(builder: impl Fn() -> Builder) -> [Server; 3] {
    [
        Server::shop(builder(), Spelling::Data),
        Server::shop(builder(), Spelling::Wrap),
        Server::shop(builder().at_routes_only(), Spelling::Wrap),
    ]
}

#[actix_web::test]
async fn bad_settings_stop_the_start_and_name_the_cause() {
    assert!(matches!(builder().ttl(0).build(), Err(BuildError::ZeroTtl)));
    assert!(matches!(builder().max_response_size(0).build(), Err(BuildError::ZeroResponseSize)));
    assert!(builder().cache_dir("").build().unwrap_err().to_string().contains("empty"));

    for (name, value, cause) in
        [("TTL", "0", "`ttl`"), ("STORE", "/dev/null/x", "/dev/null/x: Not a directory")]
    {
        for logger in ["LOGGER", "NO_LOGGER"] {
            let mut server = Process::start(test_server().env(name, value).env(logger, "1")).await;
            assert!(!server.exit().await.success());
            assert!(server.output().contains(cause), "{}", server.output());
        }
    }
}

#[actix_web::test]
async fn extreme_settings_still_protect() {
    let extreme = builder().ttl(u64::MAX).wait(Duration::MAX).max_response_size(usize::MAX);
    let dir = tempfile::tempdir().unwrap();
    for builder in [extreme.clone(), extreme.cache_dir(dir.path())] {
        let shop = Server::shop(builder, Spelling::Data);
        let call = || shop.order("k").doing("sleep=50 as=stream").into_future();
        let (a, b) = tokio::join!(call(), call());
        assert!(a.status == 201 && a.body == b.body);
    }
    assert!(logs::has(Level::Info, &["file store", dir.path().to_str().unwrap()]));

    let _ = Idempotent.ttl(0);
    assert!(logs::has(Level::Error, &["`Idempotent.ttl` must be above zero"]));
}

#[actix_web::test]
async fn the_shared_memory_store_is_one_for_all_workers() {
    let start = || Server::shop(shop::builder().store(MemoryStore::shared()), Spelling::Data);
    let first = start().order("k").await.ran(201);
    start().order("k").await.replays(&first);
}

#[actix_web::test]
async fn another_header_carries_the_key() {
    for shop in both_spellings(|| builder().header(HeaderName::from_static("x-request-id"))) {
        let call = shop.unkeyed().to("/strict").header("x-request-id", "k");
        let first = call.clone().await.ran(201);
        call.await.replays(&first);
        shop.order("k").to("/strict").await.refused(400, "missing_key");
        assert!(shop.order("k").await.ran(201).json()["derived"].is_null());
    }
}

#[actix_web::test]
async fn the_key_and_the_fingerprint_come_from_the_body() {
    let field = |name| {
        move |_: &_, body: &[u8]| {
            Some(serde_json::from_slice::<Value>(body).ok()?[name].as_str()?.to_owned())
        }
    };
    let configured = || {
        builder()
            .key_from(field("id"))
            .fingerprint(move |r, body| field("sum")(r, body).unwrap_or_default())
    };
    for shop in both_spellings(configured) {
        let event = |id, sum, attempt| {
            shop.unkeyed()
                .to("/strict")
                .body(json!({ "id": id, "sum": sum, "attempt": attempt }).to_string())
        };
        let first = event("e1", "5", 1).await.ran(201);
        event("e1", "5", 2).await.replays(&first);
        event("e1", "6", 3).await.refused(422, "key_reused");
        event("e 1", "5", 1).await.refused(400, "invalid_key");
        shop.order("k").to("/strict").await.refused(400, "missing_key");
        assert_eq!(shop.runs().await, 1);

        let large = vec![b'x'; 3 << 20];
        let sha = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&large));
        assert_eq!(shop.unkeyed().body(large).await.ran(201).json()["sha"], sha);
    }
}

#[actix_web::test]
async fn record_if_chooses_the_statuses() {
    let shop = Server::shop(builder().record_if(|status| status.as_u16() != 404), Spelling::Data);
    let first = shop.order("a").doing("status=500").await.ran(500);
    shop.order("a").await.replays(&first);
    shop.order("b").doing("status=404").await.ran(404);
    shop.order("b").await.ran(201);
}

#[actix_web::test]
async fn error_handler_reshapes_refusals() {
    let configured = || {
        builder().wait(Duration::ZERO).max_response_size(1).error_handler(|problem, request| {
            let first = problem.original_status().map(|status| status.as_u16());
            let has_id = problem.record_id().is_some();
            HttpResponse::build(problem.status()).json(json!([
                problem.code(),
                request.path(),
                first,
                has_id
            ]))
        })
    };
    for shop in both_spellings(configured) {
        let missing = shop.unkeyed().to("/strict").await;
        assert_eq!(missing.json(), json!(["missing_key", "/strict", null, false]));
        let first = shop.hold(shop.order("k")).await;
        assert_eq!(shop.order("k").await.header("retry-after"), Some("1"));
        shop.open_gate().await;
        first.await.unwrap().unwrap();
        assert_eq!(
            shop.order("k").await.json(),
            json!(["response_not_kept", "/orders", 201, true])
        );
    }
}

#[actix_web::test]
async fn observe_gets_every_outcome_once() {
    for spelling in [Spelling::Data, Spelling::Wrap] {
        let seen = Arc::new(Mutex::new(Vec::<Outcome>::new()));
        let sink = Arc::clone(&seen);
        let shop =
            Server::shop(builder().observe(move |o| sink.lock().unwrap().push(*o)), spelling);
        let count =
            async |n| until("the outcome is seen", async || seen.lock().unwrap().len() >= n).await;

        let socket = shop.order("gone").doing("hold").write(usize::MAX).await.unwrap();
        shop.until_runs(1).await;
        reset(socket);
        let waiter = tokio::spawn(shop.order("gone").into_future());
        pause(200).await;
        shop.open_gate().await;
        let replay = waiter.await.unwrap();
        count(2).await;
        seen.lock().unwrap().sort_by_key(Outcome::wait_time);
        shop.order("k").doing("panic").try_send().await.err().unwrap();
        count(3).await;
        for call in [
            shop.order("k").doing("status=429"),
            shop.order("k").doing("as=events"),
            shop.order(""),
            shop.order("k").to("/unmarked"),
            shop.unkeyed(),
        ] {
            call.await;
        }

        let seen = seen.lock().unwrap();
        let kinds: Vec<_> = seen.iter().map(|outcome| outcome.kind().as_str()).collect();
        assert_eq!(
            kinds,
            [
                "recorded",
                "replayed",
                "unknown",
                "released",
                "not_kept",
                "invalid_key",
                "unprotected"
            ]
        );
        assert_eq!(seen[1].kind(), OutcomeKind::Replayed);
        assert_eq!(seen[0].record_id().unwrap().to_string(), replay.header("x-record").unwrap());
        assert!(seen[0].wait_time().is_zero() && !seen[0].store_time().is_zero());
        assert!(!seen[1].wait_time().is_zero() && seen[3].is_recovery());
    }
}

#[actix_web::test]
async fn a_derived_key_is_stable_and_distinct() {
    let shop = Server::shop(builder(), Spelling::Data);
    let call = shop.order("k").to("/orders/7/pay").doing("status=429");
    let derived =
        async |call: crate::support::Call| call.await.json()["derived"].as_array().unwrap().clone();
    let first = derived(call.clone()).await;
    assert_eq!(first, derived(call.clone()).await);

    let mut all = HashSet::<Value>::from_iter(first);
    let others = [
        call.clone().user("bob"),
        call.clone().method("PUT"),
        call.clone().to("/orders/8/pay"),
        call.header("idempotency-key", "l"),
    ];
    for other in others {
        all.extend(derived(other).await);
    }
    assert_eq!(all.len(), 10);
}

#[actix_web::test]
async fn the_extractor_needs_a_key_and_the_names_are_exported() {
    let echo = async |key: IdempotencyKey| format!("{} {key:?}", key.as_str());
    let app = test::init_service(App::new().wrap(builder()).route("/", web::post().to(echo))).await;
    let request = test::TestRequest::post().insert_header((IDEMPOTENCY_KEY, "\"k\""));
    let body = test::call_and_read_body(&app, request.to_request()).await;
    assert_eq!(body, "\"k\" IdempotencyKey { is_recovery: false, .. }");
    let refusal: Value =
        test::call_and_read_body_json(&app, test::TestRequest::post().to_request()).await;
    assert_eq!(refusal["code"], "missing_key");
    assert_eq!(
        [IDEMPOTENCY_REPLAYED, IDEMPOTENT_REPLAYED],
        ["idempotency-replayed", "idempotent-replayed"]
    );
}

#[actix_web::test]
async fn key_from_sees_the_same_start_however_a_large_body_is_chunked() {
    let shop =
        Server::shop(builder().key_from(|_, body| Some(body.len().to_string())), Spelling::Data);
    let call = shop.unkeyed().body(vec![0; 2 << 20]);
    let first = call.clone().chunked(10_000).await.ran(201);
    call.chunked(16_384).await.replays(&first);
}
