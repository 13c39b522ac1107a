//! Retries on three processes while a Redis primary dies and its replica takes over.

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use futures_util::future::{join, join_all};
use rustix::process::Signal;

use super::ledger::Ledger;
use crate::support::{Process, pause, services::Service, test_server, until};

#[actix_web::test]
async fn sentinel() {
    let settings = ["--repl-diskless-sync-delay", "0"];
    let primary = Service::redis("redis-server", &settings).await;
    let replica = Service::redis(
        "redis-server",
        &["--replicaof", "127.0.0.1", &primary.address.port().to_string()],
    )
    .await;
    until("the replica follows", async || replica.cli(&["info"]).contains("link_status:up")).await;
    let sentinels = join_all((0..3).map(|_| Service::sentinel(&primary))).await;
    let is_ready = |sentinel: &Service| sentinel.cli(&["info"]).contains("slaves=1,sentinels=3");
    until("the sentinels know each other", async || sentinels.iter().all(is_ready)).await;
    fail_over(&Service::place("sentinel", &sentinels), &primary, Signal::KILL).await;
}

#[actix_web::test]
async fn cluster() {
    for signal in [Signal::KILL, Signal::STOP] {
        let nodes = Service::cluster(1, "1000").await;
        fail_over(&Service::place("cluster", &nodes[..3]), &nodes[0], signal).await;
    }
}

async fn fail_over(place: &str, primary: &Service, signal: Signal) {
    let ledger = Ledger::new();
    let start = async |_| {
        Process::start_with_ledger(
            test_server().env("STORE", place).env("LEASE_MS", "8000"),
            Some(ledger.file()),
        )
        .await
    };
    let servers = join_all((0..3).map(start)).await;
    let (answers, refusals, is_over) =
        (RefCell::new(Vec::new()), RefCell::new(Vec::new()), Cell::new(false));
    let insist = async |key: &str| {
        for _ in 0..2000 {
            let reply = servers[rand::random_range(0..3)].order(key).doing("sleep=5").await;
            match reply.status {
                201 => return reply,
                503 => refusals.borrow_mut().push(Instant::now()),
                status => assert_eq!(status, 409),
            }
            pause(20).await;
        }
        panic!("{key} got no answer");
    };
    let lane = async |lane| {
        for key in
            (0..100_000).take_while(|_| !is_over.get()).map(|index| format!("{lane}-{index}"))
        {
            let reply = insist(&key).await;
            answers.borrow_mut().push((key, reply));
        }
    };
    let failure = async {
        until("orders are made", async || answers.borrow().len() > 300).await;
        let replicated = answers.borrow().len();
        pause(500).await;
        primary.signal(signal);
        let failed = Instant::now();
        pause(1000).await;
        let before = answers.borrow().len();
        until("orders are made again", async || answers.borrow().len() > before + 300).await;
        is_over.set(true);
        (failed, replicated)
    };
    let ((failed, replicated), _) = join(failure, join_all((0..16).map(lane))).await;
    let outage = refusals.borrow().last().map(|last| *last - failed).unwrap_or_default();

    let (answers, mut lost) = (answers.take(), 0);
    for (index, (key, first)) in answers.iter().enumerate() {
        if insist(key).await.body != first.body {
            assert!(index >= replicated, "{key} had reached the replica, and ran again");
            lost += 1;
        }
    }
    println!("{signal:?}: {} keys, 503s for {outage:.1?}, {lost} responses lost", answers.len());
}
