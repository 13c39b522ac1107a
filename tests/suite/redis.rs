//! What is particular to Redis.

use std::{
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_web_idempotency::{
    RecordId,
    store::{Claim, Error, RedisStore, Store},
};
use futures_util::future::join_all;
use log::Level;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::support::{
    Backend, Server, Spelling, logs, pause,
    services::{Service, find},
    shop, until,
};

pub(crate) async fn works(store: RedisStore) {
    let shop = Server::shop(shop::builder().store(store.clone()), Spelling::Data);
    let retry = async |key: usize| {
        let first = shop.order(&key.to_string()).await.ran(201);
        shop.order(&key.to_string()).await.replays(&first);
    };
    join_all((0..30).map(retry)).await;
    assert_eq!(shop.runs().await, 30);
    #[cfg(feature = "testing")]
    actix_web_idempotency::store::conformance::run(store).await;
}

#[actix_web::test]
async fn valkey() {
    let server = Service::redis("valkey-server", &[]).await;
    works(RedisStore::connect(format!("redis://{}", server.address)).await.unwrap()).await;
}

#[actix_web::test]
async fn a_cluster_of_three() {
    let nodes = Service::cluster(0, "15000").await;
    let url = format!("redis://{}", nodes[0].address);
    assert!(RedisStore::connect(&url).await.unwrap_err().to_string().contains("connect_cluster"));
    let _ = logs::capture();
    nodes[2].cli(&["config", "set", "maxmemory-policy", "volatile-ttl"]);
    let store = RedisStore::connect_cluster([url]).await.unwrap().lease(Duration::from_secs(1));
    assert!(store.open().unwrap_err().to_string().contains("volatile-ttl"));
    let store = store.allow_eviction();
    assert!(logs::has(Level::Warn, &[&nodes[0].address.to_string(), "may evict"]));
    works(store).await;
    assert!(nodes.iter().all(|node| node.cli(&["dbsize"]) != "0"));
}

#[actix_web::test]
async fn a_password_is_used_and_never_shown() {
    let server = Service::redis("redis-server", &["--requirepass", "hunter2"]).await;
    let connect = |password| RedisStore::connect(format!("redis://{password}{}", server.address));
    assert!(connect("").await.is_err());
    assert!(!format!("{:?}", connect(":hunter3@").await.unwrap_err()).contains("hunter"));
    let store = connect(":hunter2@").await.unwrap();
    assert!(!format!("{store:?} {}", store.describe()).contains("hunter"));
    works(store).await;
}

#[actix_web::test]
async fn tls_checks_the_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| format!("{}/{name}", dir.path().display()));
    let request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    let made = Command::new(find("openssl"))
        .args(request.split(' '))
        .args(["-out", &certificate, "-keyout", &key])
        .output();
    assert!(made.unwrap().status.success());
    let tls = [
        "--port",
        "0",
        "--tls-port",
        "{port}",
        "--tls-auth-clients",
        "no",
        "--tls-cert-file",
        &certificate,
        "--tls-key-file",
        &key,
    ];
    let server = Service::redis("redis-server", &tls).await;

    let place = format!("rediss://{}", server.address);
    assert!(RedisStore::connect(&place).await.unwrap_err().to_string().contains("certificate"));
    let mut trusting = crate::support::test_server();
    let shop = crate::support::Process::start(
        trusting.env("STORE", place).env("SSL_CERT_FILE", certificate),
    )
    .await;
    let first = shop.order("k").await.ran(201);
    shop.order("k").await.replays(&first);
}

#[actix_web::test]
async fn a_first_request_is_two_commands_and_a_replay_one() {
    let backend = Backend::redis().await;
    let (shop, server) = (backend.shop(), Service::of(&backend));
    shop.order("loads-the-script").await.ran(201);
    let mut monitor = BufReader::new(TcpStream::connect(server.address).await.unwrap());
    monitor.write_all(b"MONITOR\r\n").await.unwrap();
    let mut lines = monitor.lines();
    lines.next_line().await.unwrap();

    for expected in [2, 1] {
        shop.order("k").await;
        server.cli(&["echo", "counted"]);
        let mut commands = 0;
        while let Some(line) =
            lines.next_line().await.unwrap().filter(|line| !line.contains("counted"))
        {
            commands += usize::from(line.contains("idempotency:") && !line.contains("lua]"));
        }
        assert_eq!(commands, expected);
    }
}

#[actix_web::test]
async fn prefixes_are_apart_and_expired_keys_leave() {
    let backend = Backend::redis().await;
    let (server, store) =
        (Service::of(&backend), RedisStore::connect(&backend.place).await.unwrap());
    for prefix in ["a:", "b \r\n{*}:"] {
        let shop = Server::shop(
            shop::builder().ttl(1).store(store.clone().prefix(prefix)),
            Spelling::Data,
        );
        shop.order("k").await.ran(201);
        shop.order("l").doing("disposition=Unknown").await.ran(201);
    }
    pause(1000).await;
    until("the keys have left", async || server.cli(&["dbsize"]) == "0").await;
}

#[actix_web::test]
async fn a_record_lives_for_its_ttl_and_at_most_a_thousandth_more() {
    let backend = Backend::redis().await;
    let (server, store) =
        (Service::of(&backend), RedisStore::connect(&backend.place).await.unwrap());
    let (store, seconds) = (store.lease(Duration::from_secs(60)), Duration::from_secs);
    let (day, small, large) = (86_400, 10, 1 << 20);
    for (claimed_for, ttl, size) in [
        (day, day, small),
        (day, day, large),
        (day, 100, small),
        (100, day, small),
        (100, 100, small),
    ] {
        let id = RecordId::from(rand::random::<[u8; 32]>());
        let Ok(Claim::Won(mut hold)) = store.claim(id, b"trace", seconds(claimed_for)).await else {
            panic!("the id is new");
        };
        let started = Instant::now();
        hold.complete(vec![0; size].into(), seconds(ttl)).await.unwrap();
        let left = server.cli(&["pttl", &format!("idempotency:{id}")]).parse().unwrap();
        let (left, most) =
            (Duration::from_millis(left), if size == small { ttl + ttl / 1000 } else { ttl });
        assert!(
            left + started.elapsed() + seconds(1) >= seconds(ttl) && left <= seconds(most),
            "{left:?}"
        );
    }
}

#[actix_web::test]
async fn a_record_is_written_once_whatever_its_ttl() {
    let backend = Backend::redis().await;
    let server = Service::of(&backend);
    for (byte, ttl) in [(1, 86_400), (2, 60)] {
        let (id, ttl) = (RecordId::from([byte; 32]), Duration::from_secs(ttl));
        let Ok(Claim::Won(mut hold)) = backend.store.claim(id, b"trace", ttl).await else {
            panic!("the id is new");
        };
        server.cli(&["config", "resetstat"]);
        hold.complete("ours".into(), ttl).await.unwrap();
        let counts = server.cli(&["info", "commandstats"]);
        assert!(counts.contains("cmdstat_set:calls=1,"), "{ttl:?}: {counts}");
    }
}

#[actix_web::test]
async fn of_records_that_travel_together_each_meets_its_own_fate() {
    let backend = Backend::redis().await;
    let (server, store) =
        (Service::of(&backend), RedisStore::connect(&backend.place).await.unwrap());
    let (ids, day) =
        ([1, 2, 3, 4].map(|byte| RecordId::from([byte; 32])), Duration::from_secs(86_400));
    let claims = join_all(ids.map(|id| store.claim(id, b"trace", day))).await;
    let [_, taken, lost, retyped] = ids.map(|id| format!("idempotency:{id}"));
    server.cli(&["set", &taken, "Rtheirs", "EX", "500"]);
    server.cli(&["del", &lost, &retyped]);
    server.cli(&["lpush", &retyped, "another type"]);

    let complete = async |claim| match claim {
        Ok(Claim::Won(mut hold)) => hold.complete("ours".into(), day).await.is_ok(),
        _ => panic!("the id is new"),
    };
    assert_eq!(join_all(claims.into_iter().map(complete)).await, [true, false, true, true]);
    for (key, value, life) in
        [(taken, "Rtheirs", 500), (lost, "Rours", 86_400), (retyped, "Rours", 86_400)]
    {
        assert_eq!(server.cli(&["get", &key]), value);
        assert!((life - 100..=life).contains(&server.cli(&["ttl", &key]).parse().unwrap()));
    }
}

#[actix_web::test]
async fn a_full_server_keeps_the_claim_and_still_tells_a_stored_record_from_a_lost_claim() {
    let backend = Backend::redis().await;
    let (server, id, day) =
        (Service::of(&backend), RecordId::from([1; 32]), Duration::from_secs(86_400));
    let claim = || backend.store.claim(id, b"trace", day);
    let Ok(Claim::Won(mut hold)) = claim().await else {
        panic!("the id is new");
    };
    server.cli(&["config", "set", "maxmemory", "1"]);
    assert!(matches!(hold.complete("ours".into(), day).await, Err(Error::Full)));
    server.cli(&["config", "set", "maxmemory", "0"]);
    assert!(matches!(claim().await, Ok(Claim::Busy)));
    hold.complete("ours".into(), day).await.unwrap();
    assert!(matches!(claim().await, Ok(Claim::Recorded(record)) if record == "ours"));

    server.cli(&["config", "set", "maxmemory", "1"]);
    hold.complete("ours".into(), day).await.unwrap();
    assert!(matches!(hold.complete("another".into(), day).await, Err(Error::ClaimLost)));
}

#[actix_web::test]
async fn a_full_or_damaged_server_refuses() {
    let backend = Backend::redis().await;
    let (shop, server) = (backend.shop(), Service::of(&backend));
    let first = shop.order("k").await.ran(201);
    server.cli(&["config", "set", "maxmemory", "1"]);
    shop.order("new").await.refused(503, "store_unavailable");
    server.cli(&["config", "set", "maxmemory", "0"]);
    shop.order("k").await.replays(&first);

    let key = format!("idempotency:{}", first.header("x-record").unwrap());
    for value in ["", "R", "Rubbish", "Cut", "?"] {
        server.cli(&["set", &key, value]);
        shop.order("k").await.refused(503, "store_unavailable");
    }
    server.cli(&["del", &key]);
    server.cli(&["lpush", &key, "another type"]);
    shop.order("k").await.refused(503, "store_unavailable");
    assert_eq!(shop.runs().await, 1);
    assert!(
        backend.store.remove(first.header("x-record").unwrap().parse().unwrap()).await.unwrap()
    );
    shop.order("k").await.ran(201);
}

#[actix_web::test]
async fn records_outlive_a_restart_with_the_documented_settings() {
    let server =
        Service::redis("redis-server", &["--appendonly", "yes", "--appendfsync", "always"]).await;
    let backend = Backend::at(format!("redis://{}", server.address), Arc::new(server)).await;
    let (shop, server) = (backend.shop(), Service::of(&backend));
    let first = shop.order("k").await.ran(201);
    server.stop();
    server.start().await;
    shop.order("k").settled().await.replays(&first);
}

#[actix_web::test]
async fn stored_values_of_format_1_open() {
    use actix_web_idempotency::{RecordId, store::Claim};

    let backend = Backend::redis().await;
    let claim = async |byte, value: &str| {
        let id = RecordId::from([byte; 32]);
        Service::of(&backend).cli(&["set", &format!("idempotency:{id}"), value, "EX", "60"]);
        backend.store.claim(id, b"", std::time::Duration::from_secs(60)).await.unwrap()
    };
    assert!(matches!(claim(1, "Rsealed").await, Claim::Recorded(record) if record == "sealed"));
    assert!(matches!(
        claim(2, "C0123456789abcdef00000000010000000000000000trace").await,
        Claim::Busy
    ));
    let lapsed = claim(3, "C0123456789abcdef00000864000000000000000000trace").await;
    assert!(matches!(lapsed, Claim::Interrupted { trace, .. } if trace == "trace"));
}
