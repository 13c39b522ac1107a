//! The rules that keep default settings safe.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix_web::{
    App, Error, FromRequest, HttpMessage, HttpRequest,
    body::MessageBody,
    dev::{Payload, Service, ServiceRequest},
    error::{ErrorServiceUnavailable, InternalError},
    http::header::{HeaderName, HeaderValue},
    middleware::{Next, from_fn},
    web,
};
use actix_web_idempotency::{Fallback, IDEMPOTENCY_KEY, Idempotent, RequireKey};
use log::Level;
use serde_json::{Value, json};

use crate::support::{
    Backend, Reply, Server, Setup, Spelling, logs,
    shop::{User, authenticate, handle},
};

everywhere!(
    an_unverified_scope_needs_the_first_credentials,
    a_failed_login_is_the_answer,
    a_5xx_is_an_interruption,
    a_sender_that_cannot_pick_a_key_gets_through,
    a_request_that_was_built_again_matches,
    chosen_headers_count_or_stay_out,
    a_retry_that_never_ends_is_refused,
);
on_stores!([file, memory, redis, postgres, sqlite, mariadb] [
    a_login_outage_before_the_marker_refuses_nobody,
    a_key_that_middleware_adds_is_protected,
]);

async fn an_unverified_scope_needs_the_first_credentials(setup: Setup) {
    let shop = setup.start_with(|builder| builder.scope(|caller| caller.header("x-tenant")));
    let guest = |key| shop.order(key).header("x-tenant", "t").without("authorization");
    for (name, own, other) in [
        ("authorization", "Bearer ann", "Bearer bob"),
        ("x-api-key", "ann", "bob"),
        ("cookie", "id=ann; theme=dark", "id=bob; theme=dark"),
    ] {
        let first = guest(name).header(name, own).await.ran(201);
        guest(name).await.refused(403, "credentials_changed");
        guest(name).header(name, other).await.refused(403, "credentials_changed");
        guest(name).header(name, own).await.replays(&first);
    }
    let split = guest("cookie").header("cookie", "theme=dark").request().header("cookie", "id=ann");
    assert!(Reply::of(split).await.unwrap().is_replay());

    let first = guest("none").await.ran(201);
    guest("none").user("ann").header("cookie", "id=ann").await.replays(&first);
    assert_eq!(shop.runs().await, 4);
}

/// Refuses with the status in `X-Login`.
struct Login;

impl FromRequest for Login {
    type Error = Error;
    type Future = std::future::Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let status =
            request.headers().get("x-login").map(|status| status.to_str().unwrap().parse());
        std::future::ready(
            status.map_or(Ok(Self), |s| Err(InternalError::new("no", s.unwrap()).into())),
        )
    }
}

async fn a_failed_login_is_the_answer(setup: Setup) {
    let shop = setup.start_with(|builder| builder.scope_from(|_: Login| Some("ann")));
    for path in ["/orders", "/strict"] {
        let first = shop.order("k").to(path).await.ran(201);
        let is_known_private = path == "/strict" || setup.spelling == Spelling::Wrap;
        for status in [408, 425, 429, 503].into_iter().chain(is_known_private.then_some(401)) {
            let refusal = shop.order("k").to(path).header("x-login", &status.to_string()).await;
            assert_eq!((refusal.status, &refusal.body[..]), (status, &b"no"[..]));
        }
        shop.order("k").to(path).await.replays(&first);
    }
    assert_eq!(shop.runs().await, 2);
    shop.order("k").to("/unmarked").header("x-login", "401").await.ran(201);

    let open = setup.start_with(|b| b.scope_from(|login: Option<Login>| login.map(|_| "ann")));
    open.order("guest").header("x-login", "401").await.ran(201);
    let refusal =
        open.order("guest").to("/strict").header("x-login", "401").await.refused(403, "no_scope");
    assert_eq!(refusal.header("x-outcome"), Some("no_scope"));
    assert!(logs::has(Level::Warn, &["/strict", "without a scope"]));
    assert_eq!(open.runs().await, 1);
}

async fn a_5xx_is_an_interruption(setup: Setup) {
    let shop = setup.start();
    let unrecorded = setup.start_with(|builder| builder.record_if(|status| status.is_success()));
    for (key, shop) in [("a", &shop), ("b", &unrecorded)] {
        assert_eq!(
            shop.order(key).doing("fail").await.ran(500).header("x-outcome"),
            Some("unknown")
        );
        shop.order(key).body("[9]").await.refused(422, "key_reused");
        // A later "nothing happened" does not speak for the first attempt.
        shop.order(key).doing("status=429").await.recovered(429);
        let done = shop.order(key).await.recovered(201);
        shop.order(key).await.replays(&done);
        assert_eq!(shop.runs().await, 3);
    }

    let strict = setup.start_with(|builder| builder.when_interrupted(Fallback::Refuse));
    let guest = strict.order("c").without("authorization");
    guest.clone().doing("fail").await.ran(500);
    guest.body("[9]").await.recovered(201);
}

async fn a_sender_that_cannot_pick_a_key_gets_through(setup: Setup) {
    let id =
        |_: &_, body: &[u8]| Some(serde_json::from_slice::<Value>(body).ok()?["id"].to_string());
    let shop = setup.start_with(|builder| builder.key_from(id));
    let deliver = |id: u8, attempt: u8| {
        shop.unkeyed().body(json!({ "id": id, "attempt": attempt }).to_string())
    };
    deliver(1, 1).doing("status=500").await.ran(500);
    deliver(1, 2).await.recovered(201);
    deliver(2, 1).doing("status=400").await.ran(400);
    let first = deliver(2, 1).await.ran(201);
    deliver(2, 1).await.replays(&first);
    assert_eq!(shop.runs().await, 4);
}

async fn a_request_that_was_built_again_matches(setup: Setup) {
    let shop = setup.start();
    let query = |text| shop.order("query").to(&format!("/orders?{text}"));
    let form = |text| shop.order("form").urlencoded(text);
    let gzip = |size: usize, byte, time| {
        shop.order(&size.to_string()).body(vec![byte; size]).gzipped(time)
    };
    for [first, again, other] in [
        ["a=1&b=x+y", "b=x%20y&a=1", "a=1&b=x%2By"].map(query),
        ["a=1&b=x+y", "b=x%20y&a=1", "a=1%26b=x+y"].map(form),
        [gzip(9, 1, 1), gzip(9, 1, 2), gzip(9, 2, 1)],
        [gzip(2 << 20, 1, 1), gzip(2 << 20, 1, 2), gzip(2 << 20, 2, 1)],
    ] {
        let first = first.await.ran(201);
        again.await.replays(&first);
        other.await.refused(422, "key_reused");
    }
    assert_eq!(shop.runs().await, 4);
}

async fn chosen_headers_count_or_stay_out(setup: Setup) {
    let shop = setup.start_with(|builder| {
        (builder.fingerprint_headers([HeaderName::from_static("x-version")]))
            .omit_headers([HeaderName::from_static("x-tag")])
    });
    let first = shop.order("k").header("x-version", "1").await.ran(201);
    shop.order("k").header("x-version", "2").await.refused(422, "key_reused");
    shop.order("k").await.refused(422, "key_reused");
    let retry = shop.order("k").header("x-version", "1").await.replays(&first);
    assert_eq!((first.header("x-tag"), retry.header("x-tag")), (Some("b"), None));
}

async fn a_retry_that_never_ends_is_refused(setup: Setup) {
    let shop = setup.start();
    let call = shop.order("k").body(vec![0; 2 << 20]);
    let first = call.clone().await.ran(201);
    assert_eq!(call.clone().without_end().await, "HTTP/1.1 422");
    call.await.replays(&first);
}

async fn a_login_outage_before_the_marker_refuses_nobody(backend: Backend) {
    async fn outage(
        request: ServiceRequest,
        next: Next<impl MessageBody>,
    ) -> Result<actix_web::dev::ServiceResponse<impl MessageBody>, Error> {
        match request.headers().contains_key("x-outage") {
            true => Err(ErrorServiceUnavailable("no accounts")),
            false => next.call(request).await,
        }
    }
    let builder = backend.builder().when_interrupted(Fallback::Refuse);
    let shop = Server::of(move || {
        // `RequireKey` on either side of the marker.
        let orders = web::resource("/orders").wrap(RequireKey).wrap(Idempotent).wrap(RequireKey);
        let orders = orders.wrap(from_fn(authenticate)).wrap(from_fn(outage));
        App::new().wrap(builder.clone()).service(orders.to(handle))
    });
    assert_eq!(shop.order("k").header("x-outage", "1").await.status, 503);
    let first = shop.order("k").await.ran(201);
    shop.order("k").await.replays(&first);
    shop.order("k").without("authorization").await.refused(403, "no_scope");
    assert!(!logs::has(Level::Warn, &["interrupted"]));
}

async fn a_key_that_middleware_adds_is_protected(backend: Backend) {
    let builder = backend.builder();
    let shop = Server::of(move || {
        let with_key = |path| {
            web::resource(path).to(handle).wrap(Idempotent).wrap_fn(|mut request, next| {
                request.headers_mut().insert(IDEMPOTENCY_KEY, HeaderValue::from_static("added"));
                request.extensions_mut().insert(User("ann".into()));
                next.call(request)
            })
        };
        // After routing, with a clone of the request alive further out.
        let routed =
            web::resource("/routed").to(handle).wrap(builder.clone()).wrap_fn(|request, next| {
                let (clone, response) = (request.request().clone(), next.call(request));
                async move { (response.await, clone).0 }
            });
        (App::new().service(routed).service(with_key("/inner").wrap(builder.clone())))
            .service(web::scope("").wrap(builder.clone()).service(with_key("/orders")))
    });
    for path in ["/orders", "/inner"] {
        let first = shop.unkeyed().to(path).await.ran(201);
        shop.unkeyed().to(path).await.replays(&first);
        shop.order("added").to(path).await.replays(&first);
    }
    shop.unkeyed().to("/routed").await.ran(201);
    assert_eq!(shop.runs_so_far(), 3);
}

#[actix_web::test]
async fn require_key_around_a_scope_or_the_app_lets_no_guest_through() {
    static REFUSALS: AtomicUsize = AtomicUsize::new(0);
    struct Flaky;
    impl FromRequest for Flaky {
        type Error = Error;
        type Future = std::future::Ready<Result<Self, Error>>;

        fn from_request(_: &HttpRequest, _: &mut Payload) -> Self::Future {
            let refuses = REFUSALS.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
            std::future::ready(if refuses {
                Err(actix_web::error::ErrorUnauthorized("no"))
            } else {
                Ok(Self)
            })
        }
    }
    let builder = Backend::memory().await.builder().scope_from(|_: Flaky| Some("ann"));
    let (outer, orders) =
        (builder.clone(), || web::resource("/orders").app_data(Idempotent).to(handle));
    let in_scope = Server::of(move || {
        App::new().wrap(builder.clone()).service(web::scope("").wrap(RequireKey).service(orders()))
    });
    let around =
        Server::of(move || App::new().service(orders()).wrap(outer.clone()).wrap(RequireKey));
    for (shop, key) in [(in_scope, "a"), (around, "b")] {
        let first = shop.order(key).await.ran(201);
        REFUSALS.store(1, SeqCst);
        assert_eq!(shop.order(key).await.status, 401);
        shop.order(key).await.replays(&first);
    }
}

#[actix_web::test]
async fn an_interrupted_key_is_not_taken_up_on_another_path() {
    let backend = Backend::memory().await;
    let by_body = Server::shop(backend.builder().key_from(|_, _| Some("event")), Spelling::Data);
    for (shop, size) in [(backend.shop(), 2 << 20), (by_body, 2)] {
        let pay = |path| shop.order("k").to(path).body(vec![0; size]);
        pay("/orders/7/pay").doing("fail").await.ran(500);
        pay("/orders/8/pay").await.refused(422, "key_reused");
        pay("/orders/7/pay").await.recovered(201);
    }
}
