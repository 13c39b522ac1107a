//! Every way to combine a marker, a scope and a login, and everyone who might retry.

use std::future::{Ready, ready};

use actix_web::{
    App, Error, FromRequest, HttpMessage, HttpRequest,
    body::BoxBody,
    dev::{Payload, ServiceRequest},
    error::ErrorUnauthorized,
    middleware::{Condition, Next, from_fn},
    web,
};
use actix_web_idempotency::{Idempotent, store::MemoryStore};

use crate::support::{
    Call, Reply, Server, Spelling, logs,
    shop::{self, User, handle},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Extensions,
    Extractor,
    Header,
    Path,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Login {
    OuterMiddleware,
    ScopeMiddleware,
    Extractor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Retry {
    Same,
    Fresh,
    Other,
    Nobody,
}

/// `NAME.NUMBER`, as a token or in a cookie.
struct Account(String);

impl FromRequest for Account {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let value = request.headers().get("authorization").or(request.headers().get("cookie"));
        let name = value.and_then(|value| value.to_str().ok()?.split([' ', '=', '.']).nth(1));
        ready(name.map(|name| Self(name.to_owned())).ok_or_else(|| ErrorUnauthorized("log in")))
    }
}

fn serve(spelling: Spelling, source: Source, login: Login) -> Server {
    let builder = shop::builder().store(MemoryStore::isolated());
    let builder = match source {
        Source::Extensions => builder,
        Source::Extractor => builder.scope_from(|account: Account| Some(account.0)),
        Source::Header => builder.scope(|caller| caller.header("x-user")),
        Source::Path => builder.scope(|c| c.request().match_info().get("user").map(str::to_owned)),
        Source::Constant => builder.scope(|_| Some("all")),
    };
    Server::of(move || {
        let middleware = |place| {
            let log_in = async |account: Account, request: ServiceRequest, next: Next<BoxBody>| {
                request.extensions_mut().insert(User(account.0));
                next.call(request).await
            };
            Condition::new(login == place, actix_web::middleware::Compat::new(from_fn(log_in)))
        };
        let route = match login {
            Login::Extractor => web::to(|_: Account, request, body| handle(request, body)),
            _ => web::to(handle),
        };
        let route = match spelling {
            Spelling::Data => route.app_data(Idempotent),
            Spelling::Wrap => route.wrap(Idempotent),
        };
        let users =
            web::scope("/{user}").route("/orders", route).wrap(middleware(Login::ScopeMiddleware));
        App::new().service(users).wrap(builder.clone()).wrap(middleware(Login::OuterMiddleware))
    })
}

fn sent_by(call: Call, header: &str, credential: &str) -> Call {
    let prefix = if header == "cookie" { "id=" } else { "Bearer " };
    call.header(header, &format!("{prefix}{credential}"))
}

/// The table in `docs/placement.md`.
fn is_recommended(spelling: Spelling, source: Source, login: Login) -> bool {
    match (source, login) {
        (Source::Extensions, Login::OuterMiddleware) | (Source::Extractor, _) => true,
        (Source::Extensions, Login::ScopeMiddleware) => spelling == Spelling::Wrap,
        _ => false,
    }
}

async fn check(spelling: Spelling, source: Source, login: Login) {
    let shop = serve(spelling, source, login);
    for header in ["authorization", "cookie"] {
        for retry in [Retry::Same, Retry::Fresh, Retry::Other, Retry::Nobody] {
            let cell = format!("{spelling:?}-{source:?}-{login:?}-{header}-{retry:?}");
            // Whoever retries claims to be Ann, wherever a claim is enough.
            let call = shop
                .order(&cell)
                .to("/ann/orders")
                .header("x-user", "ann")
                .without("authorization");
            let (before, first) =
                (shop.runs_so_far(), sent_by(call.clone(), header, "ann.1").await.ran(201));
            let second: Reply = match retry {
                Retry::Same => sent_by(call, header, "ann.1").await,
                Retry::Fresh => sent_by(call, header, "ann.2").await,
                Retry::Other => sent_by(call, header, "bob.1").await,
                Retry::Nobody => call.await,
            };
            let (ran_twice, is_shown) =
                (shop.runs_so_far() - before == 2, second.body == first.body);
            assert_eq!(is_shown, second.is_replay(), "{cell}");
            match retry {
                Retry::Other | Retry::Nobody => {
                    assert!(
                        !is_shown && second.header("location") != first.header("location"),
                        "{cell}"
                    );
                }
                _ if is_recommended(spelling, source, login) => {
                    assert!(is_shown && !ran_twice, "{cell}")
                }
                // Nothing ever names the caller, and the log says so.
                _ if ran_twice => {
                    assert_eq!((source, login), (Source::Extensions, Login::Extractor), "{cell}");
                    assert!(
                        logs::has(log::Level::Warn, &["no scope, so a retry will run again"]),
                        "{cell}"
                    );
                }
                _ => assert!(is_shown || matches!(second.status, 403 | 410), "{cell}"),
            }
        }
    }
}

#[actix_web::test]
async fn nobody_gets_anothers_response_and_nothing_repeats_in_silence() {
    for spelling in [Spelling::Data, Spelling::Wrap] {
        for source in
            [Source::Extensions, Source::Extractor, Source::Header, Source::Path, Source::Constant]
        {
            for login in [Login::OuterMiddleware, Login::ScopeMiddleware, Login::Extractor] {
                check(spelling, source, login).await;
            }
        }
    }
}
