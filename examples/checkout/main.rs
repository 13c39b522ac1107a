//! A checkout that is right wherever it fails: `cargo run --example checkout --features sqlite`.
//!
//! It reserves stock, charges a card at a provider that ignores keys, sends an email and writes an
//! order. The first three are steps, and the order commits with the response's record.

mod services;
#[path = "../support/mod.rs"]
mod support;

use std::{env, error::Error, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, ResponseError, middleware::from_fn, web,
};
use actix_web_idempotency::{
    Idempotency, Idempotent, OperationState, Receipt, ReceiptError, RequireKey, StepError,
    StepFault, Steps,
    store::{self, SqliteStore},
};
use serde::Deserialize;
use serde_json::json;
use sqlx::{AssertSqlSafe, SqlitePool, sqlite::SqliteConnectOptions};
use support::{User, authenticate};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS reservations (id TEXT PRIMARY KEY, quantity INTEGER);
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, reservation TEXT, charge INTEGER)";
const STOCK: i64 = 100;
const CENTS_EACH: i64 = 500;

#[derive(Deserialize)]
struct Cart {
    quantity: std::num::NonZeroU16,
}

/// Each is a 500, so the client retries, and the steps go on where they stopped.
#[derive(Debug, thiserror::Error)]
#[error("the checkout is not finished; retry with the same key")]
enum ShopError {
    Database(#[from] sqlx::Error),
    Step(#[from] StepFault),
    Receipt(#[from] ReceiptError),
    Store(#[from] store::Error),
}

impl ResponseError for ShopError {}

/// Lets `?` work on a step.
impl From<StepError<sqlx::Error>> for ShopError {
    fn from(error: StepError<sqlx::Error>) -> Self {
        error.flatten()
    }
}

async fn checkout(
    request: HttpRequest,
    user: web::ReqData<User>,
    cart: web::Json<Cart>,
    (steps, receipt): (Steps, Receipt),
    db: web::Data<SqlitePool>,
) -> Result<HttpResponse, ShopError> {
    let (db, quantity) = (&**db, i64::from(cart.quantity.get()));

    // The step's key names the reservation, so a repeat makes no second one.
    let reservation = steps.run("reserve", async |step| {
        let is_reserved = reserve(db, step.key(), quantity).await?;
        crash_point(&request, "reserve");
        Ok(is_reserved.then(|| step.key().to_owned()))
    });
    let Some(reservation) = reservation.await? else {
        return Ok(HttpResponse::Conflict().body("out of stock\n"));
    };

    // A decline is a value, not an error: it is final, and must not be tried again.
    let charge = steps.run("charge", async |step| {
        if step.is_recovery()
            && let Some(earlier) = services::find_charge(db, step.key()).await?
        {
            return Ok(Some(earlier));
        }
        let charge = services::charge(db, step.key(), quantity * CENTS_EACH).await?;
        crash_point(&request, "charge");
        Ok(charge)
    });
    let Some(charge) = charge.await? else {
        sqlx::query("DELETE FROM reservations WHERE id = ?").bind(reservation).execute(db).await?;
        return Ok(HttpResponse::PaymentRequired().body("the card was declined\n"));
    };

    let email = steps.run("email", async |step| {
        if !(step.is_recovery() && services::was_sent(db, step.key()).await?) {
            services::send_email(db, step.key(), &format!("We have your payment {charge}."))
                .await?;
        }
        crash_point(&request, "email");
        Ok(())
    });
    email.await?;

    let mut transaction = db.begin_with("BEGIN IMMEDIATE").await?;
    let insert = sqlx::query_scalar(
        "INSERT INTO orders (customer, reservation, charge) VALUES (?, ?, ?) RETURNING id",
    );
    let order: i64 =
        insert.bind(user.name).bind(reservation).bind(charge).fetch_one(&mut *transaction).await?;
    let reply =
        receipt.issue(HttpResponse::Created().json(json!({ "order": order, "charge": charge })))?;
    sqlx::raw_sql(AssertSqlSafe(reply.sql())).execute(&mut *transaction).await?;
    crash_point(&request, "order");
    transaction.commit().await?;
    crash_point(&request, "commit");
    Ok(reply.into())
}

async fn reserve(db: &SqlitePool, id: &str, quantity: i64) -> sqlx::Result<bool> {
    let insert = "INSERT OR IGNORE INTO reservations SELECT ?1, ?2 WHERE (SELECT total(quantity) FROM reservations) + ?2 <= ?3";
    sqlx::query(insert).bind(id).bind(quantity).bind(STOCK).execute(db).await?;
    sqlx::query_scalar("SELECT count(*) > 0 FROM reservations WHERE id = ?")
        .bind(id)
        .fetch_one(db)
        .await
}

/// "Did it go through?" The scope is the logged-in user's, so nobody learns of another's key.
async fn status(
    user: web::ReqData<User>,
    key: web::Path<String>,
    idempotency: web::Data<Idempotency>,
) -> Result<HttpResponse, ShopError> {
    let Some(operation) = idempotency.find(user.name, "POST", "/checkout", &key).await? else {
        return Ok(HttpResponse::NotFound().body("nothing is known of this key\n"));
    };
    let state = match operation.state() {
        OperationState::Running => "running",
        OperationState::Interrupted => "interrupted: send it again",
        OperationState::Done => "done",
    };
    let progress =
        || HttpResponse::Accepted().json(json!({ "state": state, "finished": operation.steps() }));
    Ok(operation.response().unwrap_or_else(progress))
}

/// Only for the demonstration.
fn crash_point(request: &HttpRequest, name: &str) {
    if request.headers().get("x-crash").is_some_and(|point| point == name) {
        eprintln!("dying after {name:?}");
        std::process::exit(1);
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let listener = support::listen()?;
    let path = env::var_os("DATABASE")
        .map_or_else(|| env::temp_dir().join("idempotency-checkout.db"), Into::into);
    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .store(SqliteStore::connect(&path).await?.lease(Duration::from_secs(2)))
        .build()?;
    let db =
        web::Data::new(SqlitePool::connect_with(SqliteConnectOptions::new().filename(path)).await?);
    for tables in [TABLES, services::TABLES] {
        sqlx::raw_sql(tables).execute(&**db).await?;
    }

    let curl = format!(
        "curl -i -H 'Authorization: Bearer ann-token' http://{}/checkout",
        listener.local_addr()?
    );
    let order = format!("{curl} -H 'Idempotency-Key: k1' --json '{{\"quantity\":2}}'");
    println!(
        "\n# Die after reserve, charge, email, order or commit:\n{order} -H 'X-Crash: charge'"
    );
    println!("\n# Start the server again, and ask what happened:\n{curl}/k1");
    println!("\n# The retry finishes the checkout, with the one charge:\n{order}");

    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        (App::new().app_data(db.clone()).app_data(web::Data::new(idempotency.clone())))
            .wrap(idempotency.clone())
            .wrap(from_fn(authenticate))
            .service(
                web::resource("/checkout").app_data(Idempotent).wrap(RequireKey).post(checkout),
            )
            .route("/checkout/{key}", web::get().to(status))
    };
    Ok(HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await?)
}
