//! The file store: percentiles and loads that do not fit criterion's model of one repeated call.
//!
//! Name the parts to run: `window`, `waiter`, `durable`, `churn`, `scale` (a million records; minutes).

mod support;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use actix_web::{App, HttpResponse, rt::time::sleep, test::init_service, web};
use actix_web_idempotency::{
    Idempotent,
    store::{FileStore, MemoryStore, Store},
};
use support::{builder, call, fresh_key, keyed, order, print_load, print_percentiles};

const SCALE_TTL: Duration = Duration::from_secs(120);

static RETURNED: Mutex<Option<Instant>> = Mutex::new(None);
static WINDOWS: Mutex<Vec<Duration>> = Mutex::new(Vec::new());

/// The store logs, at trace level, when a record has reached the kernel.
struct WindowEnd;

impl log::Log for WindowEnd {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() == log::Level::Trace && metadata.target().ends_with("file::keys")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let window = RETURNED.lock().unwrap().take().map(|returned| returned.elapsed());
            WINDOWS.lock().unwrap().extend(window);
        }
    }

    fn flush(&self) {}
}

/// Takes a millisecond, as a handler with a database does.
async fn slow_order(body: web::Bytes) -> HttpResponse {
    sleep(Duration::from_millis(1)).await;
    let response = order(body).await;
    *RETURNED.lock().unwrap() = Some(Instant::now());
    response
}

async fn app(store: impl Store) -> impl support::App {
    let app = App::new()
        .wrap(builder().ttl(86400).store(store))
        .service(web::resource("/orders").app_data(Idempotent).post(order))
        .service(web::resource("/brief").app_data(Idempotent.ttl(1)).post(order))
        .service(web::resource("/scale").app_data(Idempotent.ttl(SCALE_TTL)).post(order))
        .service(web::resource("/steps").app_data(Idempotent).post(support::in_steps))
        .service(web::resource("/slow").app_data(Idempotent).post(slow_order));
    init_service(app).await
}

async fn window(dir: &Path) {
    let app = app(FileStore::new(dir)).await;
    log::set_logger(&WindowEnd).expect("the only logger");
    log::set_max_level(log::LevelFilter::Trace);
    for _ in 0..3000 {
        call(&app, keyed("/slow", &fresh_key()).to_request()).await;
    }
    log::set_max_level(log::LevelFilter::Off);
    print_percentiles("crash window", WINDOWS.lock().unwrap().clone());
}

async fn waiter(name: &str, store: impl Store) {
    let (app, mut lags) = (app(store).await, Vec::new());
    for _ in 0..2000 {
        let key = fresh_key();
        let end = async || (call(&app, keyed("/slow", &key).to_request()).await, Instant::now()).1;
        let (a, b) = futures_util::future::join(end(), end()).await;
        lags.push(a.max(b) - a.min(b));
    }
    print_percentiles(&format!("a waiter's lag, {name}"), lags);
}

async fn durable(dir: &Path) {
    for is_durable in [true, false] {
        let app = app(FileStore::new(dir).durable(is_durable)).await;
        for (path, concurrency) in [("/orders", 1), ("/orders", 32), ("/steps", 1), ("/steps", 32)]
        {
            let first = async |_| call(&app, keyed(path, &fresh_key()).to_request()).await;
            print_load(
                &format!("durable({is_durable}), {path}, {concurrency} at once"),
                4000,
                concurrency,
                first,
            )
            .await;
        }
    }
}

async fn scale(dir: &Path) {
    let (app, mut stored) = (app(FileStore::new(dir)).await, 0);
    let send =
        async |path, key: usize| call(&app, keyed(path, &key.to_string()).to_request()).await;
    let first_expiry = Instant::now() + SCALE_TTL;
    for target in [10_000, 1_000_000] {
        print_load("filling", target - stored, 32, async |n| send("/scale", stored + n).await)
            .await;
        stored = target;
        let _ = std::process::Command::new("sync").status();
        // The same keys twice, since the kernel may have dropped their pages since they were written.
        let sample = Vec::from_iter((0..100_000).map(|_| rand::random_range(0..stored)));
        for pass in ["as found", "cached"] {
            let replay = async |n: usize| send("/scale", sample[n]).await;
            print_load(&format!("{stored} records, replay, {pass}"), sample.len(), 32, replay)
                .await;
        }
        let first = async |_| call(&app, keyed("/scale", &fresh_key()).to_request()).await;
        print_load(&format!("{stored} records, first"), 20_000, 32, first).await;
    }
    assert!(Instant::now() < first_expiry, "records expired too early");
    let last_expiry = Instant::now() + SCALE_TTL;
    println!("disk per record: {} bytes", disk_use(dir) / (stored as u64 + 40_000));
    while files(&dir.join("due")) > 0 {
        sleep(Duration::from_secs(1)).await;
    }
    println!(
        "{} files left, {:.0?} after the last expiry",
        files(&dir.join("index-v5")),
        last_expiry.elapsed()
    );
}

/// First requests at full speed, with a TTL of a second.
async fn churn(dir: &Path) {
    let app = app(FileStore::new(dir)).await;
    for _ in 0..6 {
        let first = async |_| call(&app, keyed("/brief", &fresh_key()).to_request()).await;
        print_load("churn", 100_000, 32, first).await;
        println!("{} files", files(&dir.join("index-v5")));
    }
}

fn files(path: &Path) -> usize {
    let children = fs::read_dir(path).into_iter().flatten().flatten();
    children
        .map(|child| if child.file_type().unwrap().is_dir() { files(&child.path()) } else { 1 })
        .sum()
}

fn disk_use(path: &Path) -> u64 {
    let children = fs::read_dir(path).into_iter().flatten().flatten();
    children.map(|child| disk_use(&child.path())).sum::<u64>()
        + path.metadata().unwrap().blocks() * 512
}

#[actix_web::main]
async fn main() {
    let parts: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wants =
        |name: &str| parts.iter().any(|part| part == name) || (parts.is_empty() && name != "scale");
    let scratch = tempfile::tempdir().unwrap();
    let dir = |name| scratch.path().join(name);
    if wants("window") {
        window(&dir("window")).await;
    }
    if wants("waiter") {
        waiter("file", FileStore::new(dir("waiter"))).await;
        waiter("memory", MemoryStore::isolated()).await;
    }
    if wants("durable") {
        durable(&dir("durable")).await;
    }
    if wants("churn") {
        churn(&dir("churn")).await;
    }
    if wants("scale") {
        scale(&dir("scale")).await;
    }
}
