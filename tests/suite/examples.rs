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

#[cfg(feature = "sqlite")]
#[actix_web::test]
async fn checkout() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("shop.db");
    let start = async || Process::start(example("checkout").env("DATABASE", &path)).await;
    let buy = |api: &Process, key, quantity: u8| {
        api.order(key)
            .to("/checkout")
            .user("ann-token")
            .body(format!(r#"{{"quantity":{quantity}}}"#))
    };
    let ask = |api: &Process, key, user| {
        api.unkeyed().method("GET").to(&format!("/checkout/{key}")).user(user)
    };
    let (mut api, points) = (start().await, ["reserve", "charge", "email", "order", "commit"]);
    for (index, point) in points.into_iter().enumerate() {
        assert!(buy(&api, point, 2).header("x-crash", point).try_send().await.is_err());
        api = start().await;
        let progress = ask(&api, point, "ann-token").await;
        assert!(
            progress.status == 201
                || progress.json()["finished"] == serde_json::json!(points[..index])
        );
        let done = buy(&api, point, 2).await;
        assert_eq!(done.json(), serde_json::json!({ "order": index + 1, "charge": index + 1 }));
        assert_eq!(ask(&api, point, "ann-token").await.body, done.body);
        assert_eq!(ask(&api, point, "bob-token").await.status, 404);
    }
    buy(&api, "declined", 20).await.ran(402);
    buy(&api, "too-many", 200).await.ran(409);
    let counts = "SELECT count(*), 'stock' FROM reservations UNION ALL SELECT count(*), 'charges' FROM provider_charges
        UNION ALL SELECT count(*), 'emails' FROM sent_emails UNION ALL SELECT count(*), 'orders' FROM orders";
    let counts = crate::support::shop::Database::connect(&format!("sqlite://{}", path.display()))
        .await
        .pairs(counts)
        .await;
    assert!(counts.iter().all(|(count, _)| *count == 5), "{counts:?}");
}

#[actix_web::test]
async fn webhook() {
    let api = Process::start(&mut example("webhook")).await;
    api.unkeyed().to("/").await;
    let output = api.output();
    let printed = output
        .lines()
        .filter(|line| line.contains("X-Signature"))
        .map(|line| Vec::from_iter(line.split('\'')));
    let deliveries = printed.map(|words| {
        api.unkeyed().to("/events").body(words[1].to_owned()).header("x-signature", &words[3][13..])
    });
    let [early, real, again] = <[_; 3]>::try_from(Vec::from_iter(deliveries)).ok().unwrap();
    early.await.ran(404);
    api.unkeyed().method("PUT").to("/orders/a1").await.ran(200);
    real.clone().header("x-signature", "00").await.ran(401);
    real.await.ran(200);
    assert!(again.await.is_replay());
    api.unkeyed().to("/events").await.refused(400, "missing_key");
    assert_eq!(api.output().matches("booked payment").count(), 1);
}

#[cfg(feature = "utoipa")]
#[actix_web::test]
async fn operations() {
    let api = Process::start(&mut example("operations")).await;
    let first = api.order("k").user("ann-token").await.ran(201);
    api.order("k").user("ann-token").await.replays(&first);
    let get = |path| api.unkeyed().method("GET").to(path);
    let line = r#"{outcome="replayed",method="POST",route="/orders",status="201"} 1"#;
    assert!(String::from_utf8_lossy(&get("/metrics").await.body).contains(line));
    assert_eq!(get("/ready").await.status, 200);

    let operation = &get("/openapi.json").await.json()["paths"]["/orders"]["post"];
    assert_eq!(operation["parameters"][0]["name"], "Idempotency-Key");
    assert_eq!(
        Vec::from_iter(operation["responses"].as_object().unwrap().keys()),
        ["201", "400", "403", "409", "410", "422", "503"]
    );
    crate::support::until("both deliveries are in", async || {
        api.output().matches("acknowledged").count() == 2
    })
    .await;
    assert_eq!(api.output().matches("shipping").count(), 1);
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
