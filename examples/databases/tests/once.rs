//! The two on Postgres need a throwaway server in `PGPORT`, `PGUSER` and `PGPASSWORD`, as
//! `pg_virtualenv cargo test` gives.

use std::{env, path::PathBuf};

use actix_web::{App, Route, dev::Service, error::ErrorInternalServerError, test, web};
use actix_web_idempotency::{
    Idempotency, Idempotent,
    store::{PostgresStore, SqliteStore, Store},
};
use databases::{with_diesel, with_rusqlite, with_sea_orm, with_tokio_postgres};

/// The response is lost after the commit, so only the receipt can have made the record.
async fn makes_one_order(store: impl Store, route: Route) {
    let orders =
        web::resource("/orders").app_data(Idempotent).route(route).wrap_fn(|request, next| {
            let (is_lost, response) =
                (request.headers().contains_key("x-lose"), next.call(request));
            async move {
                response.await.and_then(|ok| {
                    if is_lost { Err(ErrorInternalServerError("lost")) } else { Ok(ok) }
                })
            }
        });
    let app =
        App::new().wrap(Idempotency::builder().scope(|_| Some("ann")).store(store)).service(orders);
    let app = test::init_service(app).await;
    let unkeyed = || test::TestRequest::post().uri("/orders").set_payload("A-1001");
    let keyed = || unkeyed().insert_header(("idempotency-key", "k"));

    assert!(app.call(keyed().insert_header(("x-lose", "yes")).to_request()).await.is_err());
    let retry = keyed().send_request(&app).await;
    assert!(retry.status() == 201 && retry.headers().contains_key("idempotency-replayed"));
    assert_eq!(test::read_body(retry).await, "1");
    assert_eq!(test::call_and_read_body(&app, unkeyed().to_request()).await, "2");
}

/// A fresh database's URL.
async fn postgres(name: &str) -> String {
    let [port, user, password] =
        ["PGPORT", "PGUSER", "PGPASSWORD"].map(|name| env::var(name).expect(name));
    let url = |database| format!("postgres://{user}:{password}@127.0.0.1:{port}/{database}");
    let table = "CREATE TABLE orders (id bigserial PRIMARY KEY, sku text NOT NULL)";
    for (database, sql) in [("postgres", &*format!("CREATE DATABASE {name}")), (name, table)] {
        pool(&url(database)).get().await.unwrap().batch_execute(sql).await.unwrap();
    }
    url(name)
}

fn pool(url: &str) -> deadpool_postgres::Pool {
    let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
    deadpool_postgres::Pool::builder(manager).build().unwrap()
}

fn sqlite(dir: &tempfile::TempDir) -> PathBuf {
    let (path, table) = (
        dir.path().join("shop.db"),
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, sku TEXT NOT NULL)",
    );
    rusqlite::Connection::open(&path).unwrap().execute_batch(table).unwrap();
    path
}

#[actix_web::test]
async fn tokio_postgres() {
    let url = postgres("plain").await;
    let route = web::to(with_tokio_postgres::create_order).app_data(web::Data::new(pool(&url)));
    makes_one_order(PostgresStore::connect(url).await.unwrap(), route).await;
}

#[actix_web::test]
async fn sea_orm() {
    let url = postgres("sea").await;
    let db = web::Data::new(sea_orm::Database::connect(&url).await.unwrap());
    makes_one_order(
        PostgresStore::connect(url).await.unwrap(),
        web::to(with_sea_orm::create_order).app_data(db),
    )
    .await;
}

#[actix_web::test]
async fn diesel() {
    let dir = tempfile::tempdir().unwrap();
    let (path, store) =
        (dir.path().join("shop.db"), SqliteStore::connect(sqlite(&dir)).await.unwrap());
    let pool = with_diesel::Pool::new(diesel::r2d2::ConnectionManager::new(path.to_str().unwrap()))
        .unwrap();
    makes_one_order(store, web::to(with_diesel::create_order).app_data(web::Data::new(pool))).await;
}

#[actix_web::test]
async fn rusqlite() {
    let dir = tempfile::tempdir().unwrap();
    let path = sqlite(&dir);
    let store = SqliteStore::connect(&path).await.unwrap();
    makes_one_order(store, web::to(with_rusqlite::create_order).app_data(web::Data::new(path)))
        .await;
}
