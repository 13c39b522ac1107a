//! What the retry layer adds to a request that succeeds at once, without the network.

use std::time::Duration;

use actix_web_idempotency::client::IdempotentRetry;
use criterion::Criterion;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware, Next, Result};

/// Stands in for the server, and answers with the request's body.
struct Echo;

#[async_trait::async_trait]
impl Middleware for Echo {
    async fn handle(
        &self,
        mut request: Request,
        _: &mut http::Extensions,
        _: Next<'_>,
    ) -> Result<Response> {
        Ok(http::Response::new(request.body_mut().take().unwrap_or_default()).into())
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let mut criterion =
        Criterion::default().measurement_time(Duration::from_secs(2)).configure_from_args();
    let plain = || ClientBuilder::new(reqwest::Client::new());
    for (name, client) in
        [("plain", plain()), ("retrying", plain().with(IdempotentRetry::default()))]
    {
        let client = client.with(Echo).build();
        for size in [1 << 10, 1 << 20] {
            let body = bytes::Bytes::from(vec![0; size]);
            let send = async || {
                client
                    .post("http://127.0.0.1/")
                    .body(body.clone())
                    .send()
                    .await?
                    .bytes()
                    .await
                    .map_err(reqwest_middleware::Error::from)
            };
            criterion.bench_function(&format!("{name}/{} KiB", size >> 10), |b| {
                b.iter(|| runtime.block_on(send()).unwrap())
            });
        }
    }
}
