//! The examples do what their docs say.

use crate::support::{Process, example};

const ORDER: &str = r#"{"sku":"A-1001","quantity":2}"#;

#[actix_web::test]
async fn orders() {
    let dir = tempfile::tempdir().unwrap();
    let start = async || Process::start(example("orders").env("CACHE_DIR", dir.path())).await;
    let (one, two) = (start().await, start().await);
    let first = one.order("k").user("ann-token").body(ORDER).await.ran(201);
    two.order("k").user("ann-token").body(ORDER).await.replays(&first);
    one.order("k").user("ann-token").body(ORDER.replace('2', "3")).await.refused(422, "key_reused");
    one.order("k").user("bob-token").body(ORDER).await.ran(201);
    assert_eq!(one.order("k").user("eve").body(ORDER).await.status, 401);
    assert_eq!(one.unkeyed().user("ann-token").method("GET").await.json()[0], first.json());
    assert_eq!(one.output().matches("curl ").count(), 3);
}

#[actix_web::test]
async fn provider() {
    let api = Process::start(&mut example("provider")).await;
    let pay = api.order("k").to("/payments").user("ann-token");
    pay.clone().await.ran(504);
    let paid = pay.clone().await.ran(201);
    assert_eq!(paid.json(), serde_json::json!({ "charge": "ch_1", "recovered": true }));
    pay.await.replays(&paid);
    assert_eq!(api.output().matches("charged the card").count(), 1);
}

#[actix_web::test]
async fn webhook() {
    let home = tempfile::tempdir().unwrap();
    let api = Process::start(example("webhook").env("XDG_CACHE_HOME", home.path())).await;
    let deliver = |event: &'static str| api.unkeyed().to("/events").user("ann-token").body(event);
    let first = deliver(r#"{"id":"e1","kind":"paid","attempt":1}"#).await.ran(200);
    deliver(r#"{"id":"e1","kind":"paid","attempt":2}"#).await.replays(&first);
    deliver(r#"{"kind":"paid"}"#).await.refused(400, "missing_key");
    assert_eq!(api.output().matches("handling").count(), 1);
}

#[cfg(feature = "client")]
#[actix_web::test]
async fn client() {
    let dir = tempfile::tempdir().unwrap();
    let server = Process::start(example("orders").env("CACHE_DIR", dir.path())).await;
    let output = example("client").env("PORT", server.address.port().to_string()).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("attempts 1\n201 Created"),
        "{output:?}"
    );
    assert_eq!(server.output().matches("made order").count(), 1);
}

#[cfg(feature = "postgres")]
#[actix_web::test]
async fn postgres() {
    let database = crate::support::services::Service::postgres(&[]).await;
    let api =
        Process::start(example("postgres").env("DATABASE_URL", database.postgres_url())).await;
    let first = api.order("k").user("ann-token").await.ran(201);
    api.order("k").user("ann-token").await.replays(&first);
    assert_eq!(api.order("l").user("ann-token").await.json()["id"], 2);
}

#[cfg(feature = "sqlite")]
#[actix_web::test]
async fn sqlite() {
    let dir = tempfile::tempdir().unwrap();
    let start = async || {
        Process::start(example("sqlite").env("DATABASE", dir.path().join("shop.db"))).await
    };
    let mut api = start().await;
    assert!(api.order("k").user("ann-token").header("x-crash", "yes").try_send().await.is_err());
    assert!(!api.exit().await.success() && api.output().contains("X-Crash"));
    let api = start().await;
    let retry = api.order("k").user("ann-token").await;
    assert!(retry.is_replay() && retry.json()["id"] == 1);
    assert_eq!(api.unkeyed().user("ann-token").method("GET").await.json(), serde_json::json!([1]));
}
