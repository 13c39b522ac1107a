//! The server that `docs/performance.md` measures: `bench_server bare|memory|redis|file|unsynced`.
//!
//! It serves `POST /orders` on `127.0.0.1:$PORT`, scoped by `X-User`, with `$REDIS_URL` or
//! `$CACHE_DIR`. `$WORKERS` defaults to one.

use std::{
    env,
    error::Error,
    sync::atomic::{AtomicU64, Ordering},
};

use actix_web::{App, HttpResponse, HttpServer, web};
use actix_web_idempotency::{
    Idempotency, Idempotent,
    store::{FileStore, MemoryStore, RedisStore},
};

async fn order(body: web::Bytes) -> HttpResponse {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let (size, pad) = (body.len(), "x".repeat(256));
    HttpResponse::Created()
        .content_type("application/json")
        .body(format!(r#"{{"id":{id},"bytes":{size},"pad":"{pad}"}}"#))
}

fn routes(app: &mut web::ServiceConfig) {
    app.service(web::resource("/orders").app_data(Idempotent).post(order));
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = ("127.0.0.1", env::var("PORT")?.parse()?);
    let workers = env::var("WORKERS").map_or(Ok(1), |count| count.parse())?;
    let builder = Idempotency::builder().scope(|caller| caller.header("x-user"));

    let builder = match env::args().nth(1).as_deref() {
        Some("memory") => builder.store(MemoryStore::shared()),
        Some("redis") => builder.store(RedisStore::connect(env::var("REDIS_URL")?).await?),
        Some("file") => builder.cache_dir(env::var("CACHE_DIR")?),
        Some("unsynced") => builder.store(FileStore::new(env::var("CACHE_DIR")?).durable(false)),
        Some("bare") => {
            let server = HttpServer::new(|| App::new().configure(routes));
            return Ok(server.workers(workers).bind(address)?.run().await?);
        }
        _ => return Err("usage: bench_server bare|memory|redis|file|unsynced".into()),
    };
    let idempotency = builder.build()?;
    let shutdown = idempotency.shutdown_signal();
    let server = HttpServer::new(move || App::new().wrap(idempotency.clone()).configure(routes));
    Ok(server.shutdown_signal(shutdown).workers(workers).bind(address)?.run().await?)
}
