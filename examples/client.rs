//! Orders from the `orders` example, retrying with one key until there is an answer.
//!
//! Start this first, and the server a few seconds later:
//! `cargo run --example client --features client`.

use std::{env, error::Error, time::Duration};

use actix_web_idempotency::client::{IdempotentRetry, Operation};
use reqwest_middleware::ClientBuilder;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let port = env::var("PORT").unwrap_or_else(|_| "8080".to_owned());
    let client = reqwest::Client::builder().timeout(Duration::from_secs(15)).build()?;
    let client = ClientBuilder::new(client).with(IdempotentRetry::default()).build();

    let response = (client.post(format!("http://127.0.0.1:{port}/orders")))
        .bearer_auth("ann-token")
        .json(&serde_json::json!({ "sku": "A-1001", "quantity": 2 }))
        .send()
        .await?;
    if let Some(operation) = response.extensions().get::<Operation>() {
        println!("key {}, attempts {}", operation.key().unwrap_or("none"), operation.attempts());
    }
    println!("{} {}", response.status(), response.text().await?);
    Ok(())
}
