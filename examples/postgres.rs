//! An order and its record in one transaction: after a kill at any instant there are both or
//! neither.
//!
//! ```sh
//! DATABASE_URL=postgres://localhost/shop cargo run --example postgres --features postgres
//! curl -i localhost:8080/orders -H 'Authorization: Bearer ann-token' -H 'Idempotency-Key: 1' -d A-1001
//! ```

mod support;

use std::{env, error::Error};

use actix_web::{
    App, HttpResponse, HttpServer, error::ErrorInternalServerError, middleware::from_fn, web,
};
use actix_web_idempotency::{Idempotency, Idempotent, postgres::Tx, store::PostgresStore};
use support::{User, authenticate};

async fn create_order(
    user: web::ReqData<User>,
    sku: String,
    mut tx: Tx,
) -> actix_web::Result<HttpResponse> {
    let id: i64 =
        sqlx::query_scalar("INSERT INTO orders (customer, sku) VALUES ($1, $2) RETURNING id")
            .bind(user.name)
            .bind(sku)
            .fetch_one(&mut *tx)
            .await
            .map_err(ErrorInternalServerError)?;
    // The middleware commits, with this response as the record.
    Ok(HttpResponse::Created().json(serde_json::json!({ "id": id })))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let listener = support::listen()?;
    let url = env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let pool = sqlx::PgPool::connect(&url).await?;
    let table =
        "CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, customer text, sku text)";
    sqlx::query(table).execute(&pool).await?;

    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .store(PostgresStore::new(pool).await?)
        .build()?;
    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        let orders = web::resource("/orders").app_data(Idempotent).post(create_order);
        App::new().wrap(idempotency.clone()).wrap(from_fn(authenticate)).service(orders)
    };
    Ok(HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await?)
}
