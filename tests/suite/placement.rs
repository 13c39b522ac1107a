//! Where the middleware, the marker and authentication sit, rightly and wrongly.

use std::{future::Ready, sync::atomic::Ordering::SeqCst};

use actix_web::{
    App, Error, FromRequest, HttpRequest, HttpResponse,
    dev::{Payload, Service},
    error::{ErrorServiceUnavailable, ErrorUnauthorized},
    guard,
    http::header::HeaderName,
    middleware::{NormalizePath, from_fn},
    post, web,
};
use actix_web_idempotency::{Builder, Idempotency, Idempotent, RequireKey, store::MemoryStore};
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use log::Level;

use crate::support::{
    Server, Spelling, Spy, logs,
    shop::{self, authenticate, handle},
};

fn builder() -> Builder {
    shop::builder().store(MemoryStore::isolated())
}

fn by_header() -> Builder {
    builder().scope(|caller| caller.header("x-tenant"))
}

#[post("/orders", wrap = "Idempotent")]
async fn with_attribute(request: HttpRequest, body: web::Payload) -> Result<HttpResponse, Error> {
    handle(request, body).await
}

#[actix_web::test]
async fn guards_come_before_a_wrapped_marker() {
    // The outer layer sees no caller, a header, or nothing at all.
    for builder in [builder(), by_header().credential_headers([]), builder().at_routes_only()] {
        let shop = Server::of(move || {
            let api = web::scope("/api").wrap(from_fn(authenticate)).service(with_attribute);
            App::new().wrap(builder.clone()).service(api)
        });
        let call = shop.order("k").to("/api/orders").header("x-tenant", "t");
        let first = call.clone().await.ran(201);
        assert_eq!(call.clone().user("ann.revoked").await.status, 401);
        call.user("ann.fresh").await.replays(&first);
        assert_eq!(shop.runs().await, 1);
    }
}

#[actix_web::test]
async fn a_nested_middleware_takes_over_in_its_own_key_space() {
    let other_header = HeaderName::from_static("x-key");
    for (inner, name) in [(None, "idempotency-key"), (Some(other_header), "x-key")] {
        let outer = builder().scope(|_| Some("all"));
        let inner = inner.into_iter().fold(outer.clone(), Builder::header);
        let shop = Server::of(move || {
            let orders = web::resource("/orders").app_data(Idempotent).to(handle);
            App::new()
                .wrap(outer.clone())
                .service(orders.wrap(inner.clone()).wrap(from_fn(authenticate)))
        });
        let first = shop.unkeyed().header(name, "k").await.ran(201);
        shop.unkeyed().header(name, "k").await.replays(&first);
        assert_eq!(shop.order("k").user("ann.revoked").await.status, 401);
        assert_eq!(shop.runs().await, 1);
    }
}

#[actix_web::test]
async fn authentication_on_the_wrong_side_neither_leaks_nor_repeats() {
    let or_guest = builder().scope(|caller| {
        Some(caller.extensions().get::<shop::User>().map_or("guest".into(), |u| u.0.clone()))
    });
    for (builder, path) in [(builder(), "/data"), (builder(), "/wrap"), (or_guest, "/data")] {
        let shop = Server::of(move || {
            let inside = |path| web::resource(path).to(handle).wrap(from_fn(authenticate));
            (App::new().wrap(builder.clone()))
                .service(inside("/data").app_data(Idempotent))
                .service(inside("/wrap").wrap(Idempotent))
        });
        shop.order("k").to(path).await.ran(201);
        for user in ["ann", "bob"] {
            let retry = shop.order("k").to(path).user(user).await.refused(410, "response_not_kept");
            assert!(
                retry.header("location").is_none() && retry.json()["original_status"].is_null()
            );
            let id = retry.json()["record_id"].as_str().unwrap().to_owned();
            assert!(logs::has(Level::Error, &[&id, "Wrap authentication after"]));
        }
        assert_eq!(shop.runs().await, 1);
    }
}

#[actix_web::test]
async fn an_unverified_scope_is_bound_to_the_credentials() {
    for builder in [by_header(), builder().scope(|_| Some("all"))] {
        let shop = Server::shop(builder, Spelling::Data);
        let call = shop.order("k").header("x-tenant", "t");
        let first = call.clone().await.ran(201);
        let others = [
            call.clone().user("eve"),
            call.clone().without("authorization"),
            call.clone().header("x-api-key", "1"),
        ];
        for other in others {
            let refusal = other.await.refused(403, "credentials_changed");
            assert!(refusal.json()["detail"].as_str().unwrap().contains("already run"));
            let id = refusal.header("x-record").unwrap();
            assert!(logs::has(Level::Warn, &[id, "`scope_from`", "`credential_headers([])`"]));
        }
        call.header("cookie", "a=1").await.replays(&first);
        assert_eq!(shop.runs().await, 1);
    }

    let shop = Server::shop(
        by_header().credential_headers([HeaderName::from_static("x-secret")]),
        Spelling::Data,
    );
    let call = shop.order("k").header("x-tenant", "t").header("x-secret", "1");
    let first = call.clone().await.ran(201);
    call.clone().user("ann.fresh").await.replays(&first);
    call.header("x-secret", "2").await.refused(403, "credentials_changed");
}

#[actix_web::test]
async fn an_unverified_scope_never_opens_an_authenticated_record() {
    let either = builder().scope(|caller| {
        let user = caller.extensions().get::<shop::User>().map(|user| user.0.clone());
        user.or_else(|| caller.header("x-tenant"))
    });
    let shop = Server::shop(either, Spelling::Data);
    shop.order("k").await.ran(201);
    let forged = shop.order("k").without("authorization").header("x-tenant", "ann");
    forged.await.refused(403, "credentials_changed");
}

struct Account(String);

impl FromRequest for Account {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let token = request.headers().get("authorization").map_or("", |v| v.to_str().unwrap());
        std::future::ready(match token.split_once('.') {
            Some((_, "outage")) => Err(ErrorServiceUnavailable("no accounts")),
            Some((_, "revoked")) => Err(ErrorUnauthorized("revoked")),
            parts => Ok(Self(parts.map_or(token, |(name, _)| name).to_owned())),
        })
    }
}

#[actix_web::test]
async fn scope_from_runs_the_apps_extractor_for_replays_too() {
    let builder =
        Idempotency::builder().store(MemoryStore::isolated()).scope_from(|a: Account| Some(a.0));
    let shop = Server::of(move || {
        let handler = |_: Account, request, body| handle(request, body);
        (App::new().wrap(builder.clone()))
            .service(web::resource("/data").app_data(Idempotent).to(handler))
            .service(web::resource("/wrap").wrap(Idempotent).to(handler))
    });
    for call in [shop.order("k").to("/data"), shop.order("k").to("/wrap")] {
        let first = call.clone().await.ran(201);
        call.clone().user("ann.fresh").await.replays(&first);
        assert_eq!(call.clone().user("ann.revoked").await.status, 401);
        assert_eq!(call.clone().user("ann.outage").await.body, "no accounts");
        call.user("bob").await.ran(201);
    }
    assert_eq!(shop.runs().await, 4);
}

#[actix_web::test]
async fn a_marker_is_found_on_a_scope_a_route_and_behind_a_guard() {
    let builder = builder();
    let shop = Server::of(move || {
        let guarded = web::resource("/same").guard(guard::Header("x-version", "2"));
        App::new()
            .wrap(NormalizePath::trim())
            .wrap(builder.clone())
            .wrap(from_fn(authenticate))
            .service(web::scope("/scope").app_data(Idempotent).route("/a", web::to(handle)))
            .service(web::resource("/route").route(web::to(handle).app_data(Idempotent)))
            .service(guarded.app_data(Idempotent).to(handle))
            .service(web::resource("/same").to(handle))
    });
    shop.order("k").to("/same").await.ran(201);
    shop.order("k").to("/same").await.ran(201);
    for path in ["/scope/a", "/route", "/route/", "/same"] {
        let call = shop.order("k").to(path).header("x-version", "2");
        let first = call.clone().await.ran(201);
        call.await.replays(&first);
    }
    assert_eq!(shop.runs().await, 6);
}

#[actix_web::test]
async fn at_routes_only_keeps_other_routes_away_from_the_store() {
    let spy = Spy::new();
    let builder = builder().store(spy.clone()).at_routes_only();
    let shop = Server::shop(builder.clone(), Spelling::Wrap);
    shop.order("a bad key").to("/unmarked").await.ran(201);
    assert_eq!(spy.claims.load(SeqCst), 0);
    let first = shop.order("k").await.ran(201);
    assert_eq!(spy.claims.load(SeqCst), 1);
    // Turning the mode on or off keeps the records.
    Server::shop(shop::builder().store(spy), Spelling::Wrap).order("k").await.replays(&first);

    Server::shop(builder, Spelling::Data).order("k").to("/refunds").await.ran(201);
    assert!(logs::has(Level::Error, &["/refunds", "at_routes_only"]));
}

#[actix_web::test]
async fn a_marker_alone_is_inert() {
    let shop = Server::of(|| App::new().service(with_attribute));
    shop.order("k").await.ran(201);
    shop.order("k").await.ran(201);
    assert!(logs::has(Level::Error, &["/orders", "no `Idempotency` is wrapped"]));
}

#[actix_web::test]
async fn no_scope_on_a_marked_route_is_logged() {
    let shop = Server::shop(builder().scope(|_| Some("")), Spelling::Data);
    shop.order("unscoped").await.ran(201);
    let again = shop.order("unscoped").await.ran(201);
    assert!(logs::has(Level::Warn, &[again.header("x-record").unwrap(), "no scope"]));
}

#[actix_web::test]
async fn renaming_a_path_parameter_keeps_the_records() {
    let builder = builder();
    let with = |pattern: &'static str| {
        let builder = builder.clone();
        Server::of(move || {
            let pay = web::resource(pattern).app_data(Idempotent).to(handle);
            App::new().wrap(builder.clone()).wrap(from_fn(authenticate)).service(pay)
        })
    };
    let first = with(r"/o/{id:\d{2}}/{rest}").order("k").to("/o/12/x").await.ran(201);
    with(r"/o/{order:\d{2}}/{x}").order("k").to("/o/12/x").await.replays(&first);
}

#[actix_web::test]
async fn require_key_without_a_marker_is_logged() {
    let builder = builder();
    let shop = Server::of(move || {
        App::new()
            .wrap(builder.clone())
            .wrap(from_fn(authenticate))
            .service(web::resource("/forgot").wrap(RequireKey).to(handle))
    });
    shop.order("k").to("/forgot").await.ran(201);
    assert!(logs::has(Level::Error, &["/forgot", "no marker"]));
}

#[actix_web::test]
async fn a_request_that_outer_middleware_drops_unpolled_does_not_run() {
    let builder = builder().scope(|_| Some("all"));
    let shop = Server::of(move || {
        let orders = web::resource("/orders").app_data(Idempotent).to(handle);
        App::new().service(orders.wrap(builder.clone()).wrap_fn(|request, next| {
            let is_allowed = request.headers().contains_key("x-allowed");
            let response = next.call(request);
            async move { if is_allowed { response.await } else { Err(ErrorUnauthorized("no")) } }
        }))
    });
    assert_eq!(shop.order("k").await.status, 401);
    crate::support::pause(100).await;
    shop.order("k").header("x-allowed", "1").await.ran(201);
    assert_eq!(shop.runs().await, 1);
}

#[actix_web::test]
async fn outer_middleware_that_polls_only_when_woken_is_woken() {
    let builder = builder().scope(|_| Some("all"));
    let shop = Server::of(move || {
        let orders = web::resource("/orders").app_data(Idempotent).to(handle);
        App::new().service(orders).wrap(builder.clone()).wrap_fn(|request, next| {
            let mut responses = FuturesUnordered::from_iter([next.call(request)]);
            async move { responses.next().await.unwrap() }
        })
    });
    shop.order("alone").await.ran(201);
    for reply in join_all((0..50).map(|key| shop.order(&key.to_string()).into_future())).await {
        reply.ran(201);
    }
    assert_eq!(shop.runs().await, 51);
}

#[actix_web::test]
async fn a_path_keeps_its_route_whatever_came_before() {
    let builder = builder();
    let start = || {
        let builder = builder.clone();
        Server::of(move || {
            let resource = |pattern| web::resource(pattern).wrap(Idempotent);
            App::new()
                .wrap(builder.clone())
                .wrap(from_fn(authenticate))
                .service(resource("/o/new").guard(guard::Header("x-version", "2")).to(handle))
                .service(resource("/o/{id}").to(handle))
        })
    };
    let (used, fresh) = (start(), start());
    for key in ["a", "b", "c", "d"] {
        used.order(key).to("/o/new").header("x-version", "2").await.ran(201);
    }
    let first = used.order("a").to("/o/new").await.ran(201);
    fresh.order("a").to("/o/new").await.replays(&first);
}

#[actix_web::test]
async fn the_standard_header_does_not_move_a_nested_key_of_its_own() {
    let outer = builder().scope(|_| Some("all"));
    let inner = outer.clone().key_from(|_, _| Some("event"));
    let shop = Server::of(move || {
        let orders = web::resource("/orders").app_data(Idempotent).to(handle);
        App::new().wrap(outer.clone()).service(orders.wrap(inner.clone()))
    });
    let first = shop.unkeyed().await.ran(201);
    shop.order("k").await.replays(&first);
}

#[actix_web::test]
async fn callers_derive_their_own_keys_on_an_unprotected_route() {
    let shop = Server::shop(builder().at_routes_only(), Spelling::Wrap);
    let derived =
        async |user| shop.order("k").to("/unmarked").user(user).await.json()["derived"][0].clone();
    assert_ne!(derived("ann").await, derived("bob").await);
}

#[actix_web::test]
async fn a_failure_before_the_caller_is_known_does_not_refuse_other_callers() {
    let shop = Server::shop(builder(), Spelling::Data);
    let anonymous = shop.order("k").without("authorization");
    assert_eq!(anonymous.clone().doing("err=503").await.status, 503);
    assert_eq!(anonymous.body("[]").await.status, 201);
}

#[actix_web::test]
async fn a_trace_has_the_ttl_of_its_wrapped_marker() {
    let builder = builder().ttl(std::time::Duration::from_millis(1));
    let shop = Server::of(move || {
        let orders = web::resource("/orders").wrap(Idempotent.ttl(3600)).to(handle);
        App::new().wrap(builder.clone()).wrap(from_fn(authenticate)).service(orders)
    });
    shop.order("k").doing("disposition=Unknown").await.ran(201);
    crate::support::pause(10).await;
    shop.order("k").await.recovered(201);
}
