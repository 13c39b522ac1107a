//! Exactly once, with no database server: `cargo run --example sqlite --features sqlite`.
//!
//! The order and its record are one transaction, so a kill at any instant leaves both or neither.

mod support;

use std::{env, error::Error};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, Responder, Result,
    error::ErrorInternalServerError as failed, middleware::from_fn, web,
};
use actix_web_idempotency::{Idempotency, Idempotent, Receipt, store::SqliteStore};
use sqlx::{AssertSqlSafe, SqlitePool, sqlite::SqliteConnectOptions};
use support::{User, authenticate};

async fn create_order(
    request: HttpRequest,
    user: web::ReqData<User>,
    receipt: Receipt,
    pool: web::Data<SqlitePool>,
) -> Result<impl Responder> {
    let mut transaction = pool.begin_with("BEGIN IMMEDIATE").await.map_err(failed)?;
    let insert =
        sqlx::query_scalar("INSERT INTO orders (customer) VALUES (?) RETURNING id").bind(user.name);
    let id: i64 = insert.fetch_one(&mut *transaction).await.map_err(failed)?;
    let reply = receipt.issue(HttpResponse::Created().json(serde_json::json!({ "id": id })))?;
    sqlx::raw_sql(AssertSqlSafe(reply.sql())).execute(&mut *transaction).await.map_err(failed)?;
    transaction.commit().await.map_err(failed)?;

    // Only for the demonstration: the worst moment for a crash.
    if request.headers().contains_key("x-crash") {
        eprintln!("order {id} is committed; dying before the response");
        std::process::exit(1);
    }
    Ok(reply)
}

async fn list_orders(
    user: web::ReqData<User>,
    pool: web::Data<SqlitePool>,
) -> Result<web::Json<Vec<i64>>> {
    let ids = sqlx::query_scalar("SELECT id FROM orders WHERE customer = ?").bind(user.name);
    Ok(web::Json(ids.fetch_all(&**pool).await.map_err(failed)?))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let listener = support::listen()?;
    let path = env::var_os("DATABASE")
        .map_or_else(|| env::temp_dir().join("idempotency-example.db"), Into::into);
    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .store(SqliteStore::connect(&path).await?)
        .build()?;
    let pool =
        web::Data::new(SqlitePool::connect_with(SqliteConnectOptions::new().filename(path)).await?);
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT)")
        .execute(&**pool)
        .await?;

    let curl = format!(
        "curl -i http://{}/orders -H 'Authorization: Bearer ann-token'",
        listener.local_addr()?
    );
    let order = format!("{curl} -X POST -H 'Idempotency-Key: first-order'");
    println!(
        "\n# Make an order, and have the server die just after its commit:\n{order} -H 'X-Crash: yes'"
    );
    println!("\n# Start the server again. The retry gets that order:\n{order}");
    println!("\n# It is the only one:\n{curl}");

    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        let orders =
            web::resource("/orders").app_data(Idempotent).post(create_order).get(list_orders);
        App::new()
            .app_data(pool.clone())
            .wrap(idempotency.clone())
            .wrap(from_fn(authenticate))
            .service(orders)
    };
    Ok(HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await?)
}
