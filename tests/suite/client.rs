//! The retrying client.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use actix_web::{App, HttpRequest, HttpResponse, web};
use actix_web_idempotency::client::{IdempotentRetry, Operation, RetryError};
use futures_util::{StreamExt, future::join_all, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::{Body, Response, multipart::Form};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use crate::support::{Backend, Fault, Proxy, Server, pause};

fn quick() -> IdempotentRetry {
    IdempotentRetry::default().backoff(Duration::from_millis(1), Duration::from_millis(8))
}

fn client(retry: IdempotentRetry) -> ClientWithMiddleware {
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(2));
    ClientBuilder::new(client.build().unwrap()).with(retry).build()
}

fn operation(response: &Response) -> &Operation {
    response.extensions().get().unwrap()
}

#[derive(Clone)]
struct Seen {
    key: Option<String>,
    media_type: Option<String>,
    body: web::Bytes,
    at: Instant,
}

/// Gives each key's attempts the answers in turn, and then 201. An answer is a status, with a
/// header (`429 retry-after: 1`), a body (`409 {..}`), `hang` or `cut`.
struct Scripted {
    server: Server,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Scripted {
    fn new(answers: &[&str]) -> Self {
        let (seen, answers) = (
            Arc::<Mutex<Vec<Seen>>>::default(),
            Vec::from_iter(answers.iter().map(|a| a.to_string())),
        );
        let log = Arc::clone(&seen);
        let answer = move |request: HttpRequest, body: web::Bytes| {
            let header = |name| request.headers().get(name).map(|v| v.to_str().unwrap().to_owned());
            let (key, media_type, mut log) = (
                header("idempotency-key").or(header("x-key")),
                header("content-type"),
                log.lock().unwrap(),
            );
            let answer = answers.get(log.iter().filter(|seen| seen.key == key).count()).cloned();
            log.push(Seen { key, media_type, body, at: Instant::now() });
            respond(answer.unwrap_or("201".to_owned()))
        };
        Self {
            server: Server::of(move || App::new().default_service(web::to(answer.clone()))),
            seen,
        }
    }

    async fn post(&self, retry: IdempotentRetry) -> reqwest_middleware::Result<Response> {
        client(retry).post(self.server.url("/")).body("order").send().await
    }

    fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }
}

async fn respond(answer: String) -> HttpResponse {
    let (status, rest) = answer.split_once(' ').unwrap_or((&answer, ""));
    let mut response = HttpResponse::build(status.parse().unwrap());
    let chunk = |text: &str| stream::iter([std::io::Result::Ok(web::Bytes::from(text.to_owned()))]);
    match (rest, rest.split_once(": ")) {
        ("hang", _) => (pause(10_000).await, response.finish()).1,
        ("cut", _) => {
            let cut =
                stream::once(async { Err((pause(50).await, std::io::Error::other("cut")).1) });
            response.body(actix_web::body::SizedStream::new(10, chunk("half").chain(cut)))
        }
        (_, Some(header)) => response.insert_header(header).finish(),
        (body, None) => response.streaming(chunk(body)),
    }
}

#[actix_web::test]
async fn a_thousand_operations_over_a_bad_network_make_a_thousand_orders() {
    let backend = Backend::file().await;
    let (shop, random) = (backend.shop(), Mutex::new(StdRng::seed_from_u64(1)));
    let proxy =
        Proxy::to(shop.address, move |_| match random.lock().unwrap().random_range(0..10) {
            0 => Fault::DropRequest,
            1 | 2 => Fault::DropResponse,
            3 => Fault::Answer("HTTP/1.1 429 Slow\r\nretry-after: 0\r\ncontent-length: 0\r\n\r\n"),
            4 => Fault::Answer("HTTP/1.1 503 Down\r\ncontent-length: 0\r\n\r\n"),
            _ => Fault::None,
        });
    let (url, client) =
        (format!("http://{}/orders", proxy.await.address), client(quick().max_attempts(100)));
    let order = async |_| {
        let response = client.post(&url).bearer_auth("ann").body("{}").send().await.unwrap();
        assert_eq!(response.status(), 201);
        (response.headers().contains_key("idempotency-replayed"), response.text().await.unwrap())
    };
    let orders: HashSet<_> = stream::iter(0..1000).map(order).buffer_unordered(20).collect().await;
    assert_eq!((orders.len(), shop.runs().await), (1000, 1000));
    assert!(orders.iter().filter(|(is_replay, _)| *is_replay).count() > 100);
}

#[actix_web::test]
async fn what_is_retried_carries_the_same_key_and_bytes() {
    let answers =
        ["500", "503", "429", r#"409 {"code":"request_in_progress"}"#, "200 hang", "200 cut"];
    let server = Scripted::new(&answers);
    let form = Form::new().text("sku", "A-1001");
    let response =
        client(quick()).post(server.server.url("/")).multipart(form).send().await.unwrap();
    assert_eq!((response.status().as_u16(), operation(&response).attempts()), (201, 7));
    let seen = server.seen();
    assert_eq!(seen[0].key.as_deref(), operation(&response).key());
    assert!(
        seen.iter().all(|s| (&s.key, &s.media_type, &s.body)
            == (&seen[0].key, &seen[0].media_type, &seen[0].body))
    );
    assert!(seen[0].key.is_some() && seen[0].body.len() > 6);
}

#[actix_web::test]
async fn final_answers_come_back_intact() {
    let answers =
        ["400", "401", "404", "408", "410", "422", "409 taken", r#"409 {"code":"sold_out"}"#];
    for answer in answers
        .into_iter()
        .chain(["500 idempotency-replayed: true", "503 idempotent-replayed: true"])
    {
        let server = Scripted::new(&[answer]);
        let response = server.post(quick()).await.unwrap();
        assert_eq!((response.status().as_str(), server.seen().len()), (&answer[..3], 1));
        assert_eq!(response.url().as_str(), server.server.url("/"));
        if let Some(body) = answer.strip_prefix("409 ") {
            assert_eq!(response.text().await.unwrap(), body);
        }
    }
}

#[actix_web::test]
async fn each_operation_has_its_own_key_and_a_callers_is_kept() {
    let server = Scripted::new(&["500"]);
    let (url, other) = (server.server.url("/"), client(quick().header("x-key".parse().unwrap())));
    let client = client(quick());
    for request in [
        client.put(&url),
        client.patch(&url),
        client.delete(&url),
        other.post(&url),
        client.post(&url).header("idempotency-key", "mine"),
        client.get(&url),
    ] {
        assert_eq!(request.send().await.unwrap().status(), 201);
    }
    let keys: Vec<_> = server.seen().into_iter().map(|seen| seen.key).collect();
    assert_eq!(HashSet::<&Option<String>>::from_iter(&keys).len(), 6);
    assert_eq!((keys[9].as_deref(), keys[11].as_deref()), (Some("mine"), None));
}

#[actix_web::test]
async fn retry_after_is_honoured_in_seconds_and_as_a_date() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3));
    let wait = async |value: &str| {
        let server = Scripted::new(&[&format!("503 retry-after: {value}")]);
        assert_eq!(server.post(quick()).await.unwrap().status(), 201);
        server.seen()[1].at - server.seen()[0].at
    };
    let (seconds, date, _) = tokio::join!(wait("1"), wait(&date), wait("soon"));
    assert!(seconds.min(date) >= Duration::from_secs(1));
}

#[actix_web::test]
async fn it_stops_after_the_attempts_with_the_last_response() {
    let server = Scripted::new(&["500", "502", "503", "504 last", "500"]);
    let first = Duration::from_millis(40);
    let response =
        server.post(quick().backoff(first, Duration::MAX).max_attempts(4)).await.unwrap();
    assert!(operation(&response).key().is_some() && operation(&response).attempts() == 4);
    assert_eq!(response.text().await.unwrap(), "last");
    for (index, pair) in server.seen().windows(2).enumerate() {
        assert!(pair[1].at - pair[0].at >= first * (1 << index) - Duration::from_millis(1));
    }
}

#[actix_web::test]
async fn it_stops_at_the_deadline() {
    let retry = || quick().deadline(Duration::from_millis(500));
    for answers in [&["429 retry-after: 60"][..], &["429 retry-after: 99999999999999999999999"]] {
        assert_eq!(Scripted::new(answers).post(retry()).await.unwrap().status(), 429);
    }
    let error = Scripted::new(&["429", "200 hang"]).post(retry()).await.unwrap_err();
    assert!(RetryError::of(&error).unwrap().last_error().is_none());
}

#[actix_web::test]
async fn the_last_error_comes_with_the_key() {
    let server = Scripted::new(&[]);
    let proxy = Proxy::to(server.server.address, |_| Fault::DropRequest).await;
    let post = |retry| client(retry).post(format!("http://{}", proxy.address)).send();
    let error = post(quick().max_attempts(3)).await.unwrap_err();
    let found = RetryError::of(&error).unwrap();
    assert!(found.operation().attempts() == 3 && found.last_error().unwrap().is_request());
    assert!(error.to_string().contains(found.operation().key().unwrap()));

    let error = post(IdempotentRetry::without_keys()).await.unwrap_err();
    assert_eq!(RetryError::of(&error).unwrap().operation().attempts(), 1);
}

#[actix_web::test]
async fn without_keys_only_a_429_is_retried() {
    let server = Scripted::new(&["429", "503"]);
    assert_eq!(server.post(IdempotentRetry::without_keys()).await.unwrap().status(), 503);
    assert!(server.seen().iter().all(|seen| seen.key.is_none()));
}

#[actix_web::test]
async fn retry_if_replaces_the_rule() {
    let server = Scripted::new(&["409 locked", "500"]);
    let rule =
        quick().retry_if(|attempt| attempt.error().is_some() || attempt.body() == Some(b"locked"));
    assert_eq!(server.post(rule).await.unwrap().status(), 500);
}

#[actix_web::test]
async fn a_stream_above_the_cap_is_sent_once_and_whole() {
    for (cap, attempts) in [(3000, 2), (2999, 1), (10, 1)] {
        let server = Scripted::new(&["503"]);
        let chunks = (0..3).map(|byte| std::io::Result::Ok(vec![byte; 1000]));
        let request = client(quick().max_buffer_size(cap)).post(server.server.url("/"));
        request.body(Body::wrap_stream(stream::iter(chunks))).send().await.unwrap();
        assert_eq!(server.seen().len(), attempts);
        let whole = [[0; 1000], [1; 1000], [2; 1000]].concat();
        assert!(server.seen().iter().all(|seen| seen.key.is_some() && seen.body == whole));
    }
}

#[actix_web::test]
async fn a_hundred_clients_that_fail_together_come_back_spread_out() {
    let server = Scripted::new(&["503 retry-after: 1"]);
    let second = Duration::from_secs(1);
    join_all((0..100).map(|_| server.post(quick().backoff(second, second)))).await;
    let seen = server.seen();
    let wait =
        |retry: &Seen| retry.at - seen.iter().find(|first| first.key == retry.key).unwrap().at;
    let tenths: HashSet<_> =
        seen[100..].iter().map(|retry| wait(retry).as_millis() / 100).collect();
    assert!(seen.len() == 200 && tenths.len() >= 8, "{tenths:?}");
}

#[actix_web::test]
async fn a_redirect_never_repeats_a_write_without_a_key() {
    for target in ["/orders/1", "/orders"] {
        let server = Server::of(move || {
            let write = move |_: web::Bytes, state: web::Data<crate::support::shop::State>| {
                state.runs.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
                std::future::ready(
                    HttpResponse::SeeOther().insert_header(("location", target)).finish(),
                )
            };
            App::new()
                .route("/orders", web::post().to(write))
                .default_service(web::to(HttpResponse::TooManyRequests))
        });
        let retry = IdempotentRetry::without_keys()
            .backoff(Duration::from_millis(1), Duration::from_millis(1));
        let response =
            client(retry).post(server.url("/orders")).body("order").send().await.unwrap();
        assert_eq!((response.status().as_u16(), server.runs().await), (429, 1));
    }
}
