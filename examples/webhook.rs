//! A webhook receiver. The sender sets no `Idempotency-Key`, so the event's id is the key.
//!
//! ```sh
//! cargo run --example webhook
//! curl -i localhost:8080/events -H 'Authorization: Bearer ann-token' \
//!   -H 'Content-Type: application/json' -d '{"id":"evt_1","kind":"paid","attempt":1}'
//! ```

mod support;

use actix_web::{App, HttpServer, middleware::from_fn, web};
use actix_web_idempotency::{Idempotency, Idempotent, RequireKey};
use serde::Deserialize;
use support::{User, authenticate};

/// Leaves out `attempt`, which changes on each delivery.
#[derive(Deserialize)]
struct Event {
    id: String,
    kind: String,
}

fn parse(body: &[u8]) -> Option<Event> {
    serde_json::from_slice(body).ok()
}

async fn receive(event: web::Json<Event>) -> String {
    log::info!("handling a {:?} event", event.kind);
    format!("handled as job {}\n", rand::random::<u32>())
}

#[actix_web::main]
async fn main() -> std::io::Result<()> {
    let listener = support::listen()?;
    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|sender| sender.name))
        .key_from(|_, body| Some(parse(body)?.id))
        .fingerprint(|_, body| parse(body).map(|event| event.kind).unwrap_or_default())
        .ttl(7 * 86400) // longer than the sender keeps retrying
        .build()?;
    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        let events = web::resource("/events").app_data(Idempotent).wrap(RequireKey).post(receive);
        // Check the sender first, or a forged event could use up a real one's id.
        App::new().service(events.wrap(idempotency.clone()).wrap(from_fn(authenticate)))
    };
    HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await
}
