//! The app that most tests run, in their own process or in `test_server`.
//!
//! Its one handler does what the header `X-Do` says. Headers are not fingerprinted, so a retry can
//! be told to behave differently from the first attempt.

#![allow(dead_code)]

#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
#[path = "database.rs"]
mod database;
#[path = "steps.rs"]
mod steps;

use std::{
    collections::HashMap,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::{
    App, Error, HttpMessage, HttpRequest, HttpResponse, Resource, Result,
    body::MessageBody,
    dev::{ServiceFactory, ServiceRequest, ServiceResponse},
    error::{ErrorGatewayTimeout, ErrorUnauthorized, InternalError},
    http::StatusCode,
    middleware::{Next, from_fn},
    rt::time::{sleep, timeout},
    web::{self, Bytes},
};
#[cfg(feature = "postgres")]
use actix_web_idempotency::postgres::Tx;
use actix_web_idempotency::{
    Builder, Disposition, Idempotency, IdempotencyKey, Idempotent, Outcome, RequireKey,
    store::{self, Store},
};
use futures_util::{StreamExt, stream};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub(crate) use self::database::{Database, order_with_receipt};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spelling {
    Data,
    Wrap,
}

#[derive(Clone)]
pub(crate) struct User(pub(crate) String);

#[derive(Default)]
pub(crate) struct State {
    pub(crate) runs: AtomicUsize,
    /// What `X-Do: hold` waits for.
    pub(crate) gate: watch::Sender<bool>,
    /// Whether to print each run's start and end.
    pub(crate) keeps_ledger: bool,
    #[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
    pub(crate) database: std::sync::OnceLock<Database>,
}

pub(crate) fn builder() -> Builder {
    Idempotency::builder().scope(|caller| caller.extensions().get::<User>().map(|u| u.0.clone()))
}

/// A URL whose scheme names the store, or a directory.
pub(crate) async fn open_store(place: &str, lease: Duration) -> Arc<dyn Store> {
    match place.split_once("://") {
        #[cfg(feature = "redis")]
        Some(("redis" | "rediss", _)) => {
            Arc::new(store::RedisStore::connect(place).await.unwrap().lease(lease))
        }
        #[cfg(feature = "redis")]
        Some((kind @ ("cluster" | "sentinel"), addresses)) => {
            let urls = addresses.split(',').map(|address| format!("redis://{address}"));
            let store = match kind {
                "cluster" => store::RedisStore::connect_cluster(urls).await,
                _ => store::RedisStore::connect_sentinel(urls, "shop").await,
            };
            Arc::new(store.unwrap().lease(lease))
        }
        #[cfg(feature = "postgres")]
        Some(("postgres", _)) => {
            Arc::new(store::PostgresStore::connect(place).await.unwrap().lease(lease))
        }
        #[cfg(feature = "sqlite")]
        Some(("sqlite", path)) => {
            Arc::new(store::SqliteStore::connect(path).await.unwrap().lease(lease))
        }
        #[cfg(feature = "mysql")]
        Some(("mysql", _)) => {
            Arc::new(store::MySqlStore::connect(place).await.unwrap().lease(lease))
        }
        Some(("memory", _)) => Arc::new(store::MemoryStore::isolated().max_size(usize::MAX)),
        Some(("unsynced", dir)) => Arc::new(store::FileStore::new(dir).durable(false)),
        Some(_) => panic!("no store for {place} with a lease of {lease:?}"),
        None => Arc::new(store::FileStore::new(place)),
    }
}

pub(crate) trait Factory:
    ServiceFactory<
        ServiceRequest,
        Config = (),
        Response = ServiceResponse<Self::Body>,
        Error = Error,
        InitError = (),
    > + 'static
{
    type Body: MessageBody + 'static;
}

impl<T, B: MessageBody + 'static> Factory for T
where
    T: ServiceFactory<
            ServiceRequest,
            Config = (),
            Response = ServiceResponse<B>,
            Error = Error,
            InitError = (),
        > + 'static,
{
    type Body = B;
}

pub(crate) fn app(
    builder: Builder,
    spelling: Spelling,
    state: web::Data<State>,
) -> App<impl Factory> {
    with_outer_middleware(routes(spelling, state).wrap(builder))
}

pub(crate) fn routes(spelling: Spelling, state: web::Data<State>) -> App<impl Factory> {
    let routes = |config: &mut web::ServiceConfig| {
        let mut mark = |resource: Resource, marker: Idempotent| match spelling {
            Spelling::Data => drop(config.service(resource.app_data(marker).wrap(from_fn(fail)))),
            Spelling::Wrap => drop(config.service(resource.wrap(from_fn(fail)).wrap(marker))),
        };
        mark(
            web::resource("/w/{id}").guard(actix_web::guard::Get()).to(HttpResponse::Ok),
            Idempotent,
        );
        for path in ["/orders", "/refunds", "/orders/{id}/pay", "/w/action"] {
            mark(web::resource(path).to(handle), Idempotent);
        }
        mark(web::resource("/steps").to(steps::in_steps), Idempotent);
        mark(web::resource("/brief").to(handle), Idempotent.ttl(1));
        mark(web::resource("/strict").route(web::to(handle).wrap(RequireKey)), Idempotent);
        #[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
        mark(web::resource("/receipt").to(order_with_receipt), Idempotent);
        #[cfg(feature = "postgres")]
        mark(web::resource("/tx").to(insert_order), Idempotent);
        #[cfg(feature = "postgres")]
        mark(web::resource("/tx/first").to(async |_: Tx, body: Bytes| body), Idempotent);
        #[cfg(feature = "postgres")]
        mark(
            web::resource("/tx/steps").to(async |_: actix_web_idempotency::Steps, _: Tx| ""),
            Idempotent,
        );
        #[cfg(feature = "postgres")]
        mark(web::resource("/tx/last").to(async |body: Bytes, _: Tx| body), Idempotent);
    };
    (App::new().app_data(state).configure(routes).configure(controls))
        .route("/unmarked", web::to(handle))
}

pub(crate) fn with_outer_middleware(app: App<impl Factory>) -> App<impl Factory> {
    app.wrap(from_fn(time_out_and_report))
        .wrap(from_fn(authenticate))
        .wrap(actix_cors::Cors::permissive())
}

pub(crate) fn controls(config: &mut web::ServiceConfig) {
    let runs = async |state: web::Data<State>| web::Json(state.runs.load(SeqCst));
    let open = async |state: web::Data<State>| web::Json(state.gate.send_replace(true));
    config.route("/runs", web::get().to(runs)).route("/open", web::get().to(open));
}

/// Takes `Authorization: Bearer NAME` or `Bearer NAME.ANYTHING`. Without it the caller is anonymous.
pub(crate) async fn authenticate(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>> {
    let token = request.headers().get("authorization").map(|value| value.to_str().unwrap());
    match token.map(|token| token.trim_start_matches("Bearer ").split('.').collect::<Vec<_>>()) {
        Some(parts) if parts.last() == Some(&"revoked") => {
            return Err(ErrorUnauthorized("revoked"));
        }
        Some(parts) => drop(request.extensions_mut().insert(User(parts[0].to_owned()))),
        None => {}
    }
    next.call(request).await
}

/// Drops the request after `timeout=MS`, and shows the outcome in two headers.
async fn time_out_and_report(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>> {
    let limit = Script::of(request.request()).millis("timeout").unwrap_or(Duration::from_secs(600));
    let mut response = timeout(limit, next.call(request)).await.map_err(ErrorGatewayTimeout)??;
    let outcome = response.response().extensions().get::<Outcome>().copied();
    if let Some(outcome) = outcome {
        let id = outcome.record_id().map(|id| id.to_string()).unwrap_or_default();
        for (name, value) in [("x-outcome", outcome.kind().as_str()), ("x-record", &id)] {
            response.headers_mut().insert(name.parse().unwrap(), value.try_into()?);
        }
    }
    Ok(response)
}

/// Turns the handler's response into an `Err` after `err=STATUS`.
async fn fail(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>> {
    let status = Script::of(request.request()).status("err");
    let response = next.call(request).await;
    status.map_or(response, |status| Err(InternalError::new("inner middleware", status).into()))
}

/// The words of `X-Do`, such as `sleep=20 status=500`.
struct Script(HashMap<String, String>);

impl Script {
    fn of(request: &HttpRequest) -> Self {
        let text = request.headers().get("x-do").map_or("", |value| value.to_str().unwrap());
        let pairs = text.split_whitespace().map(|word| word.split_once('=').unwrap_or((word, "")));
        Self(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name).map(|value| value.parse().unwrap())
    }

    fn millis(&self, name: &str) -> Option<Duration> {
        self.number(name).map(Duration::from_millis)
    }

    fn status(&self, name: &str) -> Option<StatusCode> {
        self.get(name).map(|value| value.parse().unwrap())
    }
}

pub(crate) async fn handle(request: HttpRequest, body: web::Payload) -> Result<HttpResponse> {
    run(request, body, rand::random::<u32>().into()).await
}

#[cfg(feature = "postgres")]
async fn insert_order(
    request: HttpRequest,
    body: web::Payload,
    key: Option<IdempotencyKey>,
    mut tx: Tx,
) -> Result<HttpResponse> {
    let (script, key) = (Script::of(&request), key.as_ref().map(IdempotencyKey::as_str));
    let insert = "INSERT INTO orders (key, parent) VALUES ($1, $2) RETURNING id";
    let insert = sqlx::query_scalar(insert).bind(key).bind(script.get("orphan").map(|_| -1_i64));
    let id =
        insert.fetch_one(&mut *tx).await.map_err(actix_web::error::ErrorInternalServerError)?;
    if let Some(setting) = request.headers().get("x-set") {
        let statement = format!("SET LOCAL {}", setting.to_str().unwrap());
        sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&mut *tx).await.unwrap();
    }
    if script.get("swallow").is_some() {
        sqlx::query("SELECT 1 / 0").execute(&mut *tx).await.unwrap_err();
    }
    if script.get("savepoint").is_some() {
        sqlx::Connection::begin(&mut *tx).await.map(drop).unwrap_err();
        let _ = sqlx::query("SELECT").execute(&mut *tx).await;
    }
    if script.get("leak").is_some() {
        actix_web::rt::spawn(async move {
            sleep(Duration::from_secs(1)).await;
            drop(tx);
        });
    }
    run(request, body, id).await
}

async fn run(request: HttpRequest, mut body: web::Payload, id: i64) -> Result<HttpResponse> {
    let (script, state) = (Script::of(&request), request.app_data::<web::Data<State>>().unwrap());
    let key = <IdempotencyKey as actix_web::FromRequest>::extract(&request).await.ok();
    let recovery = key.as_ref().is_some_and(IdempotencyKey::is_recovery);
    let note = |event: &str| {
        if let Some(key) = key.as_ref().filter(|_| state.keeps_ledger) {
            let line = format!("{event} {} {} {recovery}\n", key.as_str(), std::process::id());
            let _ = io::stdout().write_all(line.as_bytes());
        }
    };
    note("start");
    state.runs.fetch_add(1, SeqCst);

    let mut hasher = Sha256::new();
    while script.get("skip-body").is_none()
        && let Some(chunk) = body.next().await
    {
        hasher.update(chunk?);
    }
    if script.get("hold").is_some() {
        state.gate.subscribe().wait_for(|is_open| *is_open).await.unwrap();
    }
    if let Some(time) = script.millis("sleep") {
        sleep(time).await;
    }
    if let Some(time) = script.millis("block") {
        std::thread::sleep(time);
    }
    assert!(script.get("panic").is_none(), "the test asked for a panic");
    note("end");
    if script.get("fail").is_some() {
        return Err(actix_web::error::ErrorInternalServerError("the test asked for an error"));
    }

    let derived = key.as_ref().map(|key| ["charge", "refund"].map(|label| key.derive(label)));
    let sha = hex::encode(hasher.finalize());
    let body = json!({ "id": id, "recovery": recovery, "sha": sha, "derived": derived });
    Ok(respond(&script, id, body.to_string().into()))
}

fn respond(script: &Script, id: i64, mut body: Vec<u8>) -> HttpResponse {
    let mut response = HttpResponse::build(script.status("status").unwrap_or(StatusCode::CREATED));
    response.insert_header(("location", format!("/orders/{id}")));
    for (name, value) in
        [("x-tag", "b"), ("x-tag", "a"), ("x-tag", "c"), ("set-cookie", "session=1")]
    {
        response.append_header((name, value));
    }
    if script.get("retry-after").is_some() {
        response.insert_header(("retry-after", "1"));
    }
    if let Some(name) = script.get("disposition") {
        let all = [Disposition::Record, Disposition::Release, Disposition::Unknown];
        response.extensions_mut().insert(*all.iter().find(|d| format!("{d:?}") == name).unwrap());
    }
    // JSON may end in spaces.
    body.resize(body.len().max(script.number("size").unwrap_or(0) as usize), b' ');

    let pause = script.millis("pause").unwrap_or_default();
    let chunks = |body: Vec<u8>| {
        let (start, rest) = (Bytes::copy_from_slice(&body[..10]), Bytes::from(body).slice(10..));
        let rest = stream::once(async move { (sleep(pause).await, rest).1 });
        stream::iter([start]).chain(rest).map(io::Result::Ok)
    };
    match script.get("as") {
        None => response.body(body),
        Some("empty") => response.finish(),
        Some("binary") => response
            .insert_header(("x-binary", &b"\xff\xfe"[..]))
            .body([b"\xff\0", &body[..]].concat()),
        Some("hop") => (response.insert_header(("connection", "x-hop")))
            .insert_header(("x-hop", "1"))
            .insert_header(("keep-alive", "timeout=5"))
            .insert_header(("date", "Thu, 01 Jan 2015 00:00:00 GMT"))
            .body(body),
        Some("stream") => response.streaming(chunks(body)),
        Some("events") => response.content_type("text/event-stream").streaming(chunks(body)),
        Some("broken") => {
            response.streaming(chunks(body).chain(stream::iter([Err(io::Error::other("cut"))])))
        }
        Some(other) => panic!("no response is called {other}"),
    }
}
