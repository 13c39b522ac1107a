//! `Tx` beside the usual hand-written recipe, on the database at `$DATABASE_URL`, which it
//! overwrites. Both use one pool with sqlx's default settings.

mod support;

use actix_web::{App, HttpRequest, HttpResponse, test::init_service, web};
use actix_web_idempotency::{Idempotent, postgres::Tx, store::PostgresStore};
use sqlx::{PgConnection, PgPool};
use support::{builder, call, keyed, order, print_load};

const TABLES: &str = "
    DROP TABLE IF EXISTS bench_orders, bench_keys, idempotency_records;
    CREATE TABLE bench_orders (id bigserial PRIMARY KEY, item bytea);
    CREATE TABLE bench_keys (scope text, key text, response text, PRIMARY KEY (scope, key))";
const COUNT: usize = 10_000;

async fn work(connection: &mut PgConnection, item: &[u8]) -> sqlx::Result<String> {
    let insert = sqlx::query_scalar("INSERT INTO bench_orders (item) VALUES ($1) RETURNING id");
    let id: i64 = insert.bind(item).fetch_one(connection).await?;
    Ok(format!("{id:280}"))
}

async fn with_tx(item: web::Bytes, mut tx: Tx) -> HttpResponse {
    HttpResponse::Created().body(work(&mut tx, &item).await.unwrap())
}

async fn by_hand(request: HttpRequest, item: web::Bytes, pool: web::Data<PgPool>) -> HttpResponse {
    let header = |name| request.headers().get(name).unwrap().to_str().unwrap();
    let query =
        |sql: &'static str| sqlx::query(sql).bind(header("x-user")).bind(header("idempotency-key"));
    let mut tx = pool.begin().await.unwrap();
    let claim = query("INSERT INTO bench_keys (scope, key) VALUES ($1, $2) ON CONFLICT DO NOTHING");
    let response = if claim.execute(&mut *tx).await.unwrap().rows_affected() == 1 {
        let response = work(&mut tx, &item).await.unwrap();
        let record = query("UPDATE bench_keys SET response = $3 WHERE scope = $1 AND key = $2");
        record.bind(&response).execute(&mut *tx).await.unwrap();
        response
    } else {
        let select = query("SELECT response FROM bench_keys WHERE scope = $1 AND key = $2");
        sqlx::Row::get(&select.fetch_one(&mut *tx).await.unwrap(), 0)
    };
    tx.commit().await.unwrap();
    HttpResponse::Created().body(response)
}

#[actix_web::main]
async fn main() {
    let url = std::env::var("DATABASE_URL").expect("DATABASE_URL names a throwaway database");
    let pool = PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql(TABLES).execute(&pool).await.unwrap();
    let idempotency = builder().ttl(86400).store(PostgresStore::new(pool.clone()).await.unwrap());
    let marked = |path| web::resource(path).app_data(Idempotent).wrap(idempotency.clone());
    let app = App::new()
        .app_data(web::Data::new(pool))
        .route("/recipe", web::post().to(by_hand))
        .service(marked("/tx").post(with_tx))
        .service(marked("/store").post(order));
    let app = init_service(app).await;

    let mut ratios = [Vec::new(), Vec::new()];
    for round in 0..5 {
        for (load, ratios) in ["first", "replay"].into_iter().zip(&mut ratios) {
            let rate = async |path| {
                let send =
                    async |n| call(&app, keyed(path, &format!("{round}-{n}")).to_request()).await;
                print_load(&format!("{path} {load}"), COUNT, 32, send).await
            };
            ratios.push(rate("/tx").await / rate("/recipe").await);
            rate("/store").await;
        }
    }
    for (load, mut ratios) in ["first", "replay"].into_iter().zip(ratios) {
        ratios.sort_by(f64::total_cmp);
        println!("Tx over the recipe, {load}: median {:.2}x of {ratios:.2?}", ratios[2]);
    }
}
