//! Redis as it is run: frozen nodes, shards behind one endpoint, and restricted users.

use std::{sync::Arc, time::Duration};

use actix_web_idempotency::store::{RedisStore, Store};
use futures_util::future::join_all;
use log::Level;
use rustix::process::Signal;

use crate::{
    redis::works,
    support::{Backend, Server, Spelling, logs, pause, services::Service, shop, until},
};

/// The list in `docs/stores.md`.
const COMMANDS: &str = "+eval +evalsha +get +mget +set +del +pttl +pexpire +pexpiretime";

fn user(server: &Service, name: &str, rules: &str) -> String {
    let mut command = vec!["acl", "setuser", name, "on", ">secret"];
    command.extend(rules.split(' '));
    assert_eq!(server.cli(&command), "OK");
    format!("redis://{name}:secret@{}", server.address)
}

#[actix_web::test]
async fn requests_refused_during_a_freeze_leave_no_interruption() {
    let backend = Backend::redis().await;
    let store = async || {
        shop::builder().store(shop::open_store(&backend.place, Duration::from_millis(600)).await)
    };
    let (shop, other) =
        (Server::shop(store().await, Spelling::Data), Server::shop(store().await, Spelling::Data));
    let orders = |shop: &Server, keys: std::ops::Range<u32>| {
        join_all(keys.map(|key| shop.order(&key.to_string()).into_future()).collect::<Vec<_>>())
    };
    orders(&shop, 1000..1010).await;
    Service::of(&backend).signal(Signal::STOP);
    orders(&shop, 0..200)
        .await
        .into_iter()
        .for_each(|reply| drop(reply.refused(503, "store_unavailable")));
    pause(2000).await;
    Service::of(&backend).signal(Signal::CONT);

    let (here, elsewhere) = tokio::join!(orders(&shop, 0..100), async {
        (pause(1000).await, orders(&other, 100..200).await).1
    });
    here.into_iter().chain(elsewhere).for_each(|reply| drop(reply.ran(201)));
}

#[actix_web::test]
async fn a_frozen_node_fails_only_its_own_keys() {
    let nodes = Service::cluster(0, "60000").await;
    let place = Service::place("cluster", &nodes);
    let start = async || {
        let store = shop::open_store(&place, Duration::from_millis(1500)).await;
        Server::shop(shop::builder().store(store).wait(Duration::ZERO), Spelling::Data)
    };
    let (shop, mut held) = (start().await, Vec::new());
    let id_of = async |key: &str| {
        shop.order(key).doing("status=429").await.header("x-record").unwrap().to_owned()
    };
    let mut keys = Vec::new();
    for key in (0..60).map(|key| key.to_string()) {
        let is_frozen = !nodes[0]
            .cli(&["get", &format!("idempotency:{}", id_of(&key).await)])
            .contains("MOVED");
        keys.push((key, is_frozen));
    }
    for (key, _) in &keys[..30] {
        held.push(shop.hold(shop.order(key)).await);
    }

    nodes[0].signal(Signal::STOP);
    let rival = start().await;
    let replies = join_all(keys.iter().map(|(key, _)| rival.order(key).into_future())).await;
    for (index, (reply, (_, is_frozen))) in replies.iter().zip(&keys).enumerate() {
        assert_eq!(
            reply.status,
            if *is_frozen {
                503
            } else if index < 30 {
                409
            } else {
                201
            }
        );
    }
    shop.open_gate().await;
    for (first, (key, _)) in held.into_iter().zip(&keys).filter(|(_, (_, is_frozen))| !is_frozen) {
        let first = first.await.unwrap().unwrap();
        rival.order(key).await.replays(&first);
    }
}

#[actix_web::test]
async fn keys_follow_a_slot_that_moves() {
    let nodes = Service::cluster(0, "15000").await;
    let shop = Backend::at(Service::place("cluster", &nodes[..1]), Arc::new(())).await.shop();
    let first = shop.order("k").await.ran(201);
    let key = format!("idempotency:{}", first.header("x-record").unwrap());
    let from = nodes.iter().position(|node| node.cli(&["exists", &key]) == "1").unwrap();
    let (source, target) = (&nodes[from], &nodes[(from + 1) % 3]);
    let (slot, id) = (source.cli(&["cluster", "keyslot", &key]), |node: &Service| {
        node.cli(&["cluster", "myid"])
    });
    target.cli(&["cluster", "setslot", &slot, "importing", &id(source)]);
    source.cli(&["cluster", "setslot", &slot, "migrating", &id(target)]);
    assert_eq!(
        source.cli(&[
            "migrate",
            "127.0.0.1",
            &target.address.port().to_string(),
            &key,
            "0",
            "5000"
        ]),
        "OK"
    );
    shop.order("k").await.replays(&first);
    for node in [target, source] {
        node.cli(&["cluster", "setslot", &slot, "node", &id(target)]);
    }
    shop.order("k").await.replays(&first);
}

#[actix_web::test]
async fn a_sharded_server_behind_one_endpoint_records_before_it_answers() {
    // One node with every slot refuses a script with several keys, as such an endpoint does.
    let server = Service::redis("redis-server", &["--cluster-enabled", "yes"]).await;
    server.cli(&["cluster", "addslotsrange", "0", "16383"]);
    until("the node is up", async || server.cli(&["cluster", "info"]).contains("state:ok")).await;
    let _ = logs::capture();
    let store = RedisStore::connect(user(&server, "app", &format!("~* {COMMANDS}"))).await.unwrap();
    assert!(logs::has(Level::Warn, &["cannot check whether", "evicts"]));

    server.cli(&["script", "flush"]);
    let shop = Server::shop(shop::builder().store(store), Spelling::Data);
    let replies =
        join_all((0..100).map(|key| shop.order(&key.to_string()).doing("sleep=50").into_future()))
            .await;
    assert!(replies.iter().all(|reply| reply.header("x-outcome") == Some("recorded")));
}

#[actix_web::test]
async fn the_start_tries_every_command_that_the_store_needs() {
    let server = Service::redis("redis-server", &[]).await;
    for command in COMMANDS.split(' ') {
        let url = user(&server, "short", &format!("~* {COMMANDS} {}", command.replace('+', "-")));
        let error = RedisStore::connect(url).await.and_then(|store| store.open()).unwrap_err();
        assert!(error.to_string().contains("refuses a command"), "{command}: {error}");
    }

    let store =
        RedisStore::connect(user(&server, "app", &format!("~shop:* {COMMANDS}"))).await.unwrap();
    assert!(
        shop::builder().store(store.clone()).build().unwrap_err().to_string().contains("NOPERM")
    );
    works(store.prefix("shop:")).await;
}

#[actix_web::test]
async fn a_server_that_evicts_must_be_accepted() {
    let server = Service::redis(
        "redis-server",
        &["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"],
    )
    .await;
    let store = RedisStore::connect(format!("redis://{}", server.address)).await.unwrap();
    assert!(
        shop::builder()
            .store(store.clone())
            .build()
            .unwrap_err()
            .to_string()
            .contains("allow_eviction")
    );
    Server::shop(shop::builder().store(store.allow_eviction()), Spelling::Data)
        .order("k")
        .await
        .ran(201);
}
