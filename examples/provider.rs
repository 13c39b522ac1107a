//! An API in front of a payment provider, which is a second local server here.
//!
//! The provider's first answer to each new charge comes too late, so the API answers 504 and does
//! not know whether the card was charged. The retry is a recovery. It sends the same derived key,
//! and so gets the first charge instead of a second.
//!
//! ```sh
//! cargo run --example provider
//! curl -i localhost:8080/payments -H 'Authorization: Bearer ann-token' -H 'Idempotency-Key: 1' -d 500
//! ```

mod support;

use std::{io, net::TcpListener, sync::Mutex, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, dev::Server, middleware::from_fn, rt, web};
use actix_web_idempotency::{
    Disposition, Idempotency, IdempotencyKey, Idempotent, store::MemoryStore,
};
use support::{User, authenticate};

const PROVIDER_TIMEOUT: Duration = Duration::from_secs(1);

async fn pay(key: IdempotencyKey, cents: String, provider: web::Data<String>) -> HttpResponse {
    let request = (reqwest::Client::new().post(provider.as_str()).body(cents))
        .header("Idempotency-Key", key.derive("charge"))
        .timeout(PROVIDER_TIMEOUT);
    match async { request.send().await?.error_for_status()?.text().await }.await {
        Ok(charge) => HttpResponse::Created()
            .json(serde_json::json!({ "charge": charge, "recovered": key.is_recovery() })),
        Err(_) => {
            let mut response = HttpResponse::GatewayTimeout().body("retry with the same key\n");
            response.extensions_mut().insert(Disposition::Unknown);
            response
        }
    }
}

/// Charges once for each key, as real providers do.
fn start_provider(listener: TcpListener) -> io::Result<Server> {
    static KEYS: Mutex<Vec<String>> = Mutex::new(Vec::new());

    async fn charge(key: IdempotencyKey) -> String {
        let known = KEYS.lock().unwrap().iter().position(|known| known == key.as_str());
        if let Some(index) = known {
            return format!("ch_{}", index + 1);
        }
        KEYS.lock().unwrap().push(key.as_str().to_owned());
        log::info!("the provider charged the card");
        rt::time::sleep(2 * PROVIDER_TIMEOUT).await;
        "too late".to_owned()
    }
    let app = || App::new().route("/charges", web::post().to(charge));
    Ok(HttpServer::new(app).workers(1).listen(listener)?.run())
}

#[actix_web::main]
async fn main() -> io::Result<()> {
    let (listener, provider) = (support::listen()?, TcpListener::bind("127.0.0.1:0")?);
    let provider_url = web::Data::new(format!("http://{}/charges", provider.local_addr()?));
    rt::spawn(start_provider(provider)?);

    let idempotency = Idempotency::builder()
        .scope(|caller| caller.extensions().get::<User>().map(|user| user.name))
        .store(MemoryStore::shared()) // so that it forgets when the provider does
        .build()?;
    let shutdown = idempotency.shutdown_signal();
    let app = move || {
        (App::new().app_data(provider_url.clone()))
            .wrap(idempotency.clone())
            .wrap(from_fn(authenticate))
            .service(web::resource("/payments").app_data(Idempotent).post(pay))
    };
    HttpServer::new(app).shutdown_signal(shutdown).listen(listener)?.run().await
}
