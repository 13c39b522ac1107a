//! A webhook receiver that handles each event once: `cargo run --example webhook`.
//!
//! The handler checks the signature. A forged delivery, or one that comes before its order, is not
//! recorded, so the real one still gets through. A redelivery may differ in any field.

mod support;

use std::{collections::HashMap, sync::Mutex};

use actix_web::{
    App, HttpRequest, HttpServer, Result,
    error::{ErrorBadRequest, ErrorNotFound, ErrorUnauthorized},
    web,
};
use actix_web_idempotency::{Idempotency, Idempotent, RequireKey, store::MemoryStore};
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;

const SECRET: &[u8] = b"the secret that the sender gave you";

#[derive(Deserialize)]
struct Event {
    id: String,
    order: String,
}

/// Each order's number of payments. Stands in for a database.
type Orders = web::Data<Mutex<HashMap<String, u32>>>;

fn signer(body: &[u8]) -> Hmac<sha2::Sha256> {
    Hmac::new_from_slice(SECRET).expect("any length will do").chain_update(body)
}

async fn receive(request: HttpRequest, body: web::Bytes, orders: Orders) -> Result<&'static str> {
    let signature = request.headers().get("x-signature").and_then(|value| hex::decode(value).ok());
    signer(&body).verify_slice(&signature.unwrap_or_default()).map_err(ErrorUnauthorized)?;

    let event: Event = serde_json::from_slice(&body).map_err(ErrorBadRequest)?;
    let mut orders = orders.lock().unwrap();
    let payments =
        orders.get_mut(&event.order).ok_or_else(|| ErrorNotFound("no such order yet\n"))?;
    *payments += 1;
    log::info!("booked payment {payments} of order {:?}", event.order);
    Ok("booked\n")
}

async fn create_order(name: web::Path<String>, orders: Orders) -> &'static str {
    orders.lock().unwrap().entry(name.into_inner()).or_default();
    "created\n"
}

#[actix_web::main]
async fn main() -> std::io::Result<()> {
    let listener = support::listen()?;
    let idempotency = Idempotency::builder()
        .webhook("payments", |_request, body| Some(serde_json::from_slice::<Event>(body).ok()?.id))
        .ttl(7 * 86400) // longer than the sender keeps trying
        .store(MemoryStore::shared()) // so that it forgets when the orders do
        .build()?;

    let address = listener.local_addr()?;
    let deliver = |attempt: u32| {
        let body = format!(r#"{{"id":"evt_1","order":"a1","attempt":{attempt}}}"#);
        let signature = hex::encode(signer(body.as_bytes()).finalize().into_bytes());
        format!("curl -i http://{address}/events -d '{body}' -H 'X-Signature: {signature}'")
    };
    println!("\n# Too early, so 404:\n{}", deliver(1));
    println!("\n# Make the order:\ncurl -X PUT http://{address}/orders/a1");
    println!("\n# The next delivery is booked:\n{}", deliver(2));
    println!("\n# And the one after is not:\n{}", deliver(3));

    let (orders, shutdown) = (Orders::default(), idempotency.shutdown_signal());
    let app = move || {
        let events = web::resource("/events").app_data(Idempotent).wrap(RequireKey).post(receive);
        (App::new().app_data(orders.clone()).service(events.wrap(idempotency.clone())))
            .route("/orders/{name}", web::put().to(create_order))
    };
    HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await
}
