//! What an operator needs: `cargo run --example operations --features utoipa`.
//!
//! `/metrics` has Prometheus counters, `/ready` is for a readiness probe, and `/openapi.json` describes
//! the header and the refusals. Each order goes through a queue that delivers twice, and ships once.

mod support;

use std::{collections::BTreeMap, io, sync::Mutex};

use actix_web::{App, HttpResponse, HttpServer, middleware::from_fn, web};
use actix_web_idempotency::{
    Idempotency, IdempotencyKey, Idempotent, Outcome, Problem, store::MemoryStore,
};
use support::{User, authenticate};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use utoipa::OpenApi;

/// By their labels, none of which is a caller's text.
static COUNTERS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

fn count(outcome: &Outcome) {
    let (kind, method, route) =
        (outcome.kind(), outcome.method(), outcome.route().unwrap_or("none"));
    let status = outcome.status().map_or(0, u16::from);
    let labels = format!(r#"outcome="{kind}",method="{method}",route={route:?},status="{status}""#);
    *COUNTERS.lock().unwrap().entry(labels).or_default() += 1;
}

async fn metrics() -> String {
    let counters = COUNTERS.lock().unwrap();
    let lines = counters
        .iter()
        .map(|(labels, count)| format!("idempotency_requests_total{{{labels}}} {count}\n"));
    "# TYPE idempotency_requests_total counter\n".to_owned() + &String::from_iter(lines)
}

async fn ready(idempotency: web::Data<Idempotency>) -> HttpResponse {
    match idempotency.ping().await.inspect_err(|error| log::warn!("not ready: {error}")) {
        Ok(()) => HttpResponse::Ok().finish(),
        Err(_) => HttpResponse::ServiceUnavailable().finish(),
    }
}

#[utoipa::path(post, path = "/orders", params(IdempotencyKey), responses((status = 201, body = u32), Problem))]
async fn create_order(queue: web::Data<UnboundedSender<u32>>) -> HttpResponse {
    let order = rand::random();
    for _delivery in 0..2 {
        let _ = queue.send(order);
    }
    HttpResponse::Created().json(order)
}

#[derive(OpenApi)]
#[openapi(paths(create_order))]
struct Api;

async fn consume(mut queue: UnboundedReceiver<u32>, idempotency: Idempotency) {
    while let Some(order) = queue.recv().await {
        let shipment = idempotency.once("shipments", order, async move |step| {
            log::info!("shipping order {order}");
            io::Result::Ok(format!("parcel {}", step.key()))
        });
        match shipment.await {
            Ok(parcel) => log::info!("acknowledged order {order}: {parcel}"),
            Err(error) => log::warn!("leaving order {order} to be delivered again: {error}"),
        }
    }
}

#[actix_web::main]
async fn main() -> io::Result<()> {
    let listener = support::listen()?;
    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .store(MemoryStore::shared())
        .observe(count)
        .build()?;
    let (queue, deliveries) = unbounded_channel();
    tokio::spawn(consume(deliveries, idempotency.clone()));

    let address = listener.local_addr()?;
    println!(
        "\ncurl -i -X POST http://{address}/orders -H 'Authorization: Bearer ann-token' -H 'Idempotency-Key: 1'"
    );
    println!("curl -i http://{address}/{{metrics,ready,openapi.json}}");

    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        let orders = web::resource("/orders").app_data(Idempotent).post(create_order);
        (App::new()
            .app_data(web::Data::new(idempotency.clone()))
            .app_data(web::Data::new(queue.clone())))
        .service(orders.wrap(idempotency.clone()).wrap(from_fn(authenticate)))
        .route("/metrics", web::get().to(metrics))
        .route("/ready", web::get().to(ready))
        .route("/openapi.json", web::get().to(async || web::Json(Api::openapi())))
    };
    HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await
}
