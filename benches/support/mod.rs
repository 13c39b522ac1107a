//! Requests and timing loops that the benchmarks share.

#![allow(dead_code)]

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use actix_http::Request;
use actix_web::{
    Error, HttpResponse,
    dev::{Service, ServiceResponse},
    rt::SystemRunner,
    test::TestRequest,
    web::Bytes,
};
use actix_web_idempotency::{Builder, Idempotency, Steps, store::MemoryStore};
use criterion::Bencher;

pub(crate) const ORDER: &str = r#"{"sku":"A-1001","quantity":2,"note":"leave it at the door"}"#;

pub(crate) trait App: Service<Request, Response = ServiceResponse, Error = Error> {}

impl<S: Service<Request, Response = ServiceResponse, Error = Error>> App for S {}

/// Records live for a second, so that a benchmark's millions of keys fit in memory.
pub(crate) fn builder() -> Builder {
    Idempotency::builder()
        .scope(|caller| caller.header("x-user"))
        .ttl(1)
        .store(MemoryStore::isolated().max_size(usize::MAX))
}

pub(crate) async fn order(_: Bytes) -> HttpResponse {
    HttpResponse::Created().content_type("application/json").body("x".repeat(280))
}

pub(crate) async fn in_steps(steps: Steps, body: Bytes) -> Result<HttpResponse, Error> {
    for name in ["reserve", "charge", "email"] {
        steps.run(name, async |step| Ok::<_, Error>(step.key().to_owned())).await?;
    }
    Ok(order(body).await)
}

pub(crate) fn fresh_key() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("{:036}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub(crate) fn unkeyed(path: &str) -> TestRequest {
    (TestRequest::post().uri(path).set_payload(ORDER))
        .insert_header(("x-user", "ann"))
        .insert_header(("content-type", "application/json"))
}

pub(crate) fn keyed(path: &str, key: &str) -> TestRequest {
    unkeyed(path).insert_header(("idempotency-key", key))
}

pub(crate) async fn call(app: &impl App, request: Request) {
    let response = app.call(request).await.expect("a response");
    assert!(response.status().is_success(), "{}", response.status());
}

pub(crate) fn time_calls(
    bencher: &mut Bencher<'_>,
    system: &SystemRunner,
    app: &impl App,
    request: impl Fn() -> Request,
) {
    bencher.iter_custom(|count| system.block_on(time_of(count, app, &request)));
}

/// Makes `count` calls one after another. Making the requests is not counted.
pub(crate) async fn time_of(count: u64, app: &impl App, request: impl Fn() -> Request) -> Duration {
    let mut total = Duration::ZERO;
    for start in (0..count).step_by(32) {
        let requests: Vec<_> = (start..count.min(start + 32)).map(|_| request()).collect();
        let started = Instant::now();
        for request in requests {
            call(app, request).await;
        }
        total += started.elapsed();
    }
    total
}

pub(crate) fn percentile(samples: &mut [Duration], percent: usize) -> Duration {
    samples.sort();
    samples[(samples.len() - 1) * percent / 100]
}

pub(crate) fn print_percentiles(name: &str, mut samples: Vec<Duration>) {
    let [median, p99] = [50, 99].map(|percent| percentile(&mut samples, percent));
    println!("{name}: median {median:.1?}, p99 {p99:.1?} ({} samples)", samples.len());
}

/// Runs `count` calls, `concurrency` at a time, and prints their rate and latency.
pub(crate) async fn print_load(
    name: &str,
    count: usize,
    concurrency: usize,
    call: impl AsyncFn(usize),
) -> f64 {
    let (started, call) = (Instant::now(), &call);
    let lane = |first| async move {
        let mut samples = Vec::new();
        for index in (first..count).step_by(concurrency) {
            let started = Instant::now();
            call(index).await;
            samples.push(started.elapsed());
        }
        samples
    };
    let samples = futures_util::future::join_all((0..concurrency).map(lane)).await.concat();
    let rate = count as f64 / started.elapsed().as_secs_f64();
    print_percentiles(&format!("{name}: {rate:.0}/s"), samples);
    rate
}
