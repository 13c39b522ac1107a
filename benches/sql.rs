//! A `Receipt`, and on Postgres `Tx`, beside the usual hand-written recipe, on the database at
//! `$DATABASE_URL`, which it overwrites. All use one pool with sqlx's default settings. With
//! `$DELAY_US`, each message to or from a server takes that much longer, as over a network.

mod support;

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use actix_web::{App, HttpRequest, HttpResponse, test::init_service, web};
use actix_web_idempotency::{
    Idempotent, Issued, Receipt,
    postgres::Tx,
    store::{MySqlStore, PostgresStore, SqliteStore},
};
use sqlx::{AssertSqlSafe, Pool, Row};
use support::{builder, call, keyed, print_load};

const TABLES: &str = "
    DROP TABLE IF EXISTS bench_orders; DROP TABLE IF EXISTS bench_keys; DROP TABLE IF EXISTS idempotency_records;
    DROP TABLE IF EXISTS bench_claims;
    CREATE TABLE bench_claims (name varchar(255) PRIMARY KEY, response text);
    CREATE TABLE bench_orders (item text);
    CREATE TABLE bench_keys (name varchar(255) PRIMARY KEY, response text)";
const ROUNDS: usize = 7;
/// How many at once, and how many keys in a round.
const LOADS: [(usize, usize); 2] = [(1, 300), (32, 3000)];

/// As many claims as can ever share a statement and a commit.
const BEST_BATCH: usize = 32;

/// A UUID, as clients send them.
fn key(concurrency: usize, round: usize, n: usize) -> String {
    let number = (concurrency << 40 | round << 32 | n) as u128;
    uuid::Uuid::from_u128(number.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
        .to_string()
}

fn insert_claims(keys: impl Iterator<Item = String>) -> AssertSqlSafe<String> {
    let rows = Vec::from_iter(keys.map(|key| format!("('{key}')")));
    AssertSqlSafe(format!("INSERT INTO bench_claims (name) VALUES {}", rows.join(", ")))
}

/// The URL of a relay that delays each message.
fn far_away(url: &str, delay: Duration) -> String {
    let (mut url, relay) =
        (reqwest::Url::parse(url).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let server = url.socket_addrs(|| None).expect("a host and a port");
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(relay.local_addr().unwrap().port())).unwrap();
    let pass_on = move |mut from: TcpStream, mut to: TcpStream| -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true)?;
        while let size @ 1.. = from.read(&mut buffer)? {
            thread::sleep(delay);
            to.write_all(&buffer[..size])?;
        }
        to.shutdown(std::net::Shutdown::Both)
    };
    thread::spawn(move || {
        for client in relay.incoming().map(Result::unwrap) {
            let server = TcpStream::connect(&*server).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || pass_on(from, to));
            }
        }
    });
    url.into()
}

fn response() -> String {
    "x".repeat(280)
}

async fn with_tx(item: String, mut tx: Tx) -> HttpResponse {
    sqlx::query("INSERT INTO bench_orders VALUES ($1)").bind(item).execute(&mut *tx).await.unwrap();
    HttpResponse::Created().body(response())
}

/// The same handlers for each database.
macro_rules! routes {
    ($database:ty, $url:expr, $begin:literal, $insert:literal, $or_not:literal, $one:literal, $two:literal) => {{
        const WORK: &str = concat!("INSERT INTO bench_orders VALUES (", $one, ")");

        async fn with_receipt(
            item: String,
            receipt: Receipt,
            pool: web::Data<Pool<$database>>,
        ) -> Issued {
            let mut tx = pool.begin_with($begin).await.unwrap();
            sqlx::query(WORK).bind(item).execute(&mut *tx).await.unwrap();
            let reply = receipt.issue(HttpResponse::Created().body(response())).unwrap();
            sqlx::raw_sql(AssertSqlSafe(reply.sql())).execute(&mut *tx).await.unwrap();
            tx.commit().await.unwrap();
            reply
        }

        async fn by_hand(
            request: HttpRequest,
            item: String,
            pool: web::Data<Pool<$database>>,
        ) -> HttpResponse {
            let key = request.headers().get("idempotency-key").unwrap().to_str().unwrap();
            let mut tx = pool.begin_with($begin).await.unwrap();
            let claim = sqlx::query(concat!(
                $insert,
                " INTO bench_keys (name) VALUES (",
                $one,
                ")",
                $or_not
            ));
            let body = if claim.bind(key).execute(&mut *tx).await.unwrap().rows_affected() == 1 {
                sqlx::query(WORK).bind(item).execute(&mut *tx).await.unwrap();
                let record = sqlx::query(concat!(
                    "UPDATE bench_keys SET response = ",
                    $one,
                    " WHERE name = ",
                    $two
                ));
                record.bind(response()).bind(key).execute(&mut *tx).await.unwrap();
                response()
            } else {
                let select =
                    sqlx::query(concat!("SELECT response FROM bench_keys WHERE name = ", $one));
                select.bind(key).fetch_one(&mut *tx).await.unwrap().get(0)
            };
            tx.commit().await.unwrap();
            HttpResponse::Created().body(body)
        }

        /// The least that any receipt costs: the work, one statement that is not prepared and ends a
        /// claim, and a share of the best batch of claims. Its own was made beforehand, so it waits for none.
        async fn floor(request: HttpRequest, item: String, pool: web::Data<Pool<$database>>) -> HttpResponse {
            static COUNT: AtomicUsize = AtomicUsize::new(0);
            let count = COUNT.fetch_add(1, Relaxed);
            if count.is_multiple_of(BEST_BATCH) {
                let claims = insert_claims((0..BEST_BATCH).map(|n| key(0, 0, count + n)));
                sqlx::raw_sql(claims).execute(&**pool).await.unwrap();
            }
            let key = request.headers().get("idempotency-key").unwrap().to_str().unwrap();
            let mut tx = pool.begin_with($begin).await.unwrap();
            sqlx::query(WORK).bind(item).execute(&mut *tx).await.unwrap();
            let record = format!("UPDATE bench_claims SET response = '{}' WHERE name = '{key}'", response());
            sqlx::raw_sql(AssertSqlSafe(record)).execute(&mut *tx).await.unwrap();
            tx.commit().await.unwrap();
            HttpResponse::Created().body(response())
        }

        let pool = Pool::<$database>::connect($url).await.unwrap();
        sqlx::raw_sql(TABLES).execute(&pool).await.unwrap();
        for (concurrency, keys) in LOADS {
            for round in 0..ROUNDS {
                let claims = insert_claims((0..keys).map(|n| key(concurrency, round, n)));
                sqlx::raw_sql(claims).execute(&pool).await.unwrap();
            }
        }
        let data = web::Data::new(pool.clone());
        (pool, [web::to(by_hand), web::to(floor), web::to(with_receipt)].map(|route| route.app_data(data.clone())))
    }};
}

#[actix_web::main]
async fn main() {
    let mut url = std::env::var("DATABASE_URL").expect("DATABASE_URL names a throwaway database");
    if let Ok(delay) = std::env::var("DELAY_US") {
        url = far_away(&url, Duration::from_micros(delay.parse().expect("a number")));
    }
    let (mut paths, builder) = (vec!["/floor", "/receipt"], builder().ttl(86400));
    let (builder, [by_hand, floor, with_receipt]) = match url.split_once("://").expect("a URL") {
        ("postgres", _) => {
            let (pool, routes) = routes!(
                sqlx::Postgres,
                &url,
                "BEGIN",
                "INSERT",
                " ON CONFLICT DO NOTHING",
                "$1",
                "$2"
            );
            paths.push("/tx");
            (builder.store(PostgresStore::new(pool).await.unwrap()), routes)
        }
        ("mysql", _) => {
            let (_, routes) = routes!(sqlx::MySql, &url, "BEGIN", "INSERT IGNORE", "", "?", "?");
            (builder.store(MySqlStore::connect(&url).await.unwrap()), routes)
        }
        (_, path) => {
            // This makes the file, in WAL mode.
            SqliteStore::connect(path).await.unwrap();
            let (_, routes) =
                routes!(sqlx::Sqlite, &url, "BEGIN IMMEDIATE", "INSERT OR IGNORE", "", "?", "?");
            (builder.store(SqliteStore::connect(path).await.unwrap()), routes)
        }
    };
    let marked = |path| web::resource(path).app_data(Idempotent).wrap(builder.clone());
    let app = App::new()
        .route("/recipe", by_hand)
        .route("/floor", floor)
        .service(marked("/receipt").route(with_receipt));
    let app = init_service(app.service(marked("/tx").post(with_tx))).await;

    for (concurrency, keys) in LOADS {
        let mut ratios = std::collections::BTreeMap::<_, Vec<f64>>::new();
        for (round, load) in (0..ROUNDS).flat_map(|round| [(round, "first"), (round, "replay")]) {
            let rate = async |path| {
                let send = async |n| {
                    call(&app, keyed(path, &key(concurrency, round, n % keys)).to_request()).await
                };
                let count = if load == "replay" { 3 * keys } else { keys };
                print_load(&format!("{path} {load}"), count, concurrency, send).await
            };
            let recipe = rate("/recipe").await;
            for path in paths.iter().filter(|path| (**path, load) != ("/floor", "replay")) {
                ratios.entry((*path, load)).or_default().push(rate(path).await / recipe);
            }
        }
        for ((path, load), mut ratios) in ratios {
            ratios.sort_by(f64::total_cmp);
            println!(
                "{concurrency} at once, {path} over the recipe, {load}: median {:.2}x of {ratios:.2?}",
                ratios[ROUNDS / 2]
            );
        }
    }
}
