//! An orders API whose `POST /orders` is safe to retry: `cargo run --example orders`.
//!
//! Two copies with their own `PORT` and the same `CACHE_DIR` share their records.

mod support;

use std::{env, io, sync::Mutex};

use actix_web::{App, HttpResponse, HttpServer, middleware::from_fn, web};
use actix_web_idempotency::{Idempotency, Idempotent};
use serde::{Deserialize, Serialize};
use support::{User, authenticate};

#[derive(Clone, Deserialize, Serialize)]
struct Item {
    sku: String,
    quantity: u32,
}

#[derive(Clone, Serialize)]
struct Order {
    id: String,
    customer: &'static str,
    #[serde(flatten)]
    item: Item,
}

/// Stands in for a database.
type Orders = web::Data<Mutex<Vec<Order>>>;

async fn create_order(
    user: web::ReqData<User>,
    item: web::Json<Item>,
    orders: Orders,
) -> HttpResponse {
    let id = format!("ord_{:016x}", rand::random::<u64>());
    let order = Order { id, customer: user.name, item: item.0 };
    log::info!("made order {} for {}", order.id, order.customer);
    orders.lock().unwrap().push(order.clone());
    HttpResponse::Created().json(order)
}

async fn list_orders(user: web::ReqData<User>, orders: Orders) -> HttpResponse {
    let orders = orders.lock().unwrap();
    HttpResponse::Ok().json(Vec::from_iter(orders.iter().filter(|o| o.customer == user.name)))
}

#[actix_web::main]
async fn main() -> io::Result<()> {
    let listener = support::listen()?;
    let mut builder = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .ttl(86400);
    if let Some(dir) = env::var_os("CACHE_DIR") {
        builder = builder.cache_dir(dir);
    }
    let idempotency = builder.build()?;

    let url = format!("http://{}/orders", listener.local_addr()?);
    for (what, user, quantity) in [
        ("Make an order. Send it again, even after a restart, and get the same one", "ann", 2),
        ("The same key with another body is refused with 422", "ann", 3),
        ("Another user's use of the key makes their own order", "bob", 2),
    ] {
        println!(
            "\n# {what}:\ncurl -i {url} -H 'Authorization: Bearer {user}-token' \\\n  \
             -H 'Idempotency-Key: first-order' -H 'Content-Type: application/json' \\\n  \
             -d '{{\"sku\":\"A-1001\",\"quantity\":{quantity}}}'"
        );
    }

    let (orders, shutdown) = (Orders::default(), idempotency.shutdown_signal());
    let app = move || {
        App::new()
            .app_data(orders.clone())
            .wrap(idempotency.clone())
            .wrap(from_fn(authenticate)) // wrapped later, so it runs first
            .service(
                web::resource("/orders").app_data(Idempotent).post(create_order).get(list_orders),
            )
    };
    HttpServer::new(app).workers(4).shutdown_signal(shutdown).listen(listener)?.run().await
}
