//! The shop as a process of its own, set up through the environment. It prints a ledger of runs.

mod shop;

use std::{env, io, net::TcpListener, time::Duration};

use actix_web::{HttpServer, rt::signal, web};
use actix_web_idempotency::Fallback;
use shop::{Spelling, State};

fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[actix_web::main]
async fn main() -> io::Result<()> {
    if env::var("NO_LOGGER").is_err() {
        env_logger::Builder::new().parse_filters("info,actix_web_idempotency=trace").init();
    }
    let store = match env::var("STORE") {
        Ok(place) => {
            Some(shop::open_store(&place, Duration::from_millis(number("LEASE_MS", 1000))).await)
        }
        Err(_) => None,
    };
    let builder = move || {
        let mut builder = shop::builder().ttl(number("TTL", 86400));
        if let Some(store) = &store {
            builder = builder.store(store.clone());
        }
        if env::var("REFUSE").is_ok() {
            builder = builder.when_interrupted(Fallback::Refuse);
        }
        builder
    };
    let spelling = if env::var("WRAP").is_ok() { Spelling::Wrap } else { Spelling::Data };
    let state = web::Data::new(State { keeps_ledger: true, ..State::default() });

    #[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
    if let Ok(url) = env::var("DATABASE") {
        let _ = state.database.set(shop::Database::connect(&url).await);
    }

    // A file size limit stands in for a full disk, and must not end the process.
    let too_large = signal::unix::SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw());
    let _ignored = signal::unix::signal(too_large)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("Listening on http://{}", listener.local_addr()?);
    let workers = number("WORKERS", 2) as usize;
    if env::var("DRAIN").is_ok() {
        let idempotency = builder().build()?;
        let shutdown = idempotency.shutdown_signal();
        let app = move || {
            shop::with_outer_middleware(
                shop::routes(spelling, state.clone()).wrap(idempotency.clone()),
            )
        };
        return HttpServer::new(app)
            .workers(workers)
            .shutdown_signal(shutdown)
            .listen(listener)?
            .run()
            .await;
    }
    let app = move || shop::app(builder(), spelling, state.clone());
    HttpServer::new(app).workers(workers).shutdown_timeout(0).listen(listener)?.run().await
}
