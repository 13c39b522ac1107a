//! Several server processes on one store, and their deaths.

use std::{fs, process::Command};

use futures_util::future::join_all;
use rustix::process::Signal;
use sha2::{Digest, Sha256};

use crate::support::{Backend, Process, copy_of_test_server, pause, test_server};

on_stores!([file, redis, postgres, sqlite, mariadb] [
    copies_sent_to_three_processes_run_once,
    a_killed_attempt_is_noticed,
    a_forced_shutdown_is_noticed,
    a_handler_that_blocks_its_worker_keeps_its_claim,
]);

async fn copies_sent_to_three_processes_run_once(backend: Backend) {
    let env = [("LEASE_MS", "15000")];
    let servers = join_all((0..3).map(|_| backend.process(&env))).await;
    let rounds = 40;
    for round in 0..rounds {
        let copies = |script| {
            let call = move |server: &Process| server.order(&round.to_string()).doing(script);
            join_all(servers.iter().cycle().take(24).map(move |server| call(server).into_future()))
        };
        // Each of these runs and releases, so lockfiles are deleted while others race for them.
        if round % 4 == 0 {
            assert!(copies("status=429").await.iter().all(|reply| reply.status == 429));
        }
        let replies = copies("").await;
        assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
        assert_eq!(replies[0].json()["recovery"], false);
    }
    let runs: u64 = join_all(servers.iter().map(|server| server.runs())).await.iter().sum();
    assert_eq!(runs, rounds + rounds / 4 * 24);
}

async fn a_killed_attempt_is_noticed(backend: Backend) {
    for (key, spelling) in [("a", "DATA"), ("b", "WRAP")] {
        let (doomed, next) =
            (backend.process(&[(spelling, "1")]).await, backend.process(&[(spelling, "1")]).await);
        let strict = backend.process(&[(spelling, "1"), ("REFUSE", "1")]).await;
        let first = doomed.hold(doomed.order(key)).await;
        drop(doomed);
        assert!(first.await.unwrap().is_err());

        strict.order(key).await.refused(410, "outcome_unknown");
        next.order(key).body("[]").await.refused(422, "key_reused");
        next.order(key).doing("status=500").await.recovered(500);
        let done = next.order(key).await.recovered(201);
        strict.order(key).await.replays(&done);
        assert_eq!((next.runs().await, strict.runs().await), (2, 0));
    }
}

async fn a_forced_shutdown_is_noticed(backend: Backend) {
    let mut doomed = backend.process(&[]).await;
    let first = doomed.hold(doomed.order("k")).await;
    doomed.signal(Signal::TERM);
    assert!(doomed.exit().await.success() && first.await.unwrap().is_err());
    assert!(!doomed.output().contains("panicked"), "{}", doomed.output());
    backend.process(&[]).await.order("k").await.recovered(201);
}

async fn a_handler_that_blocks_its_worker_keeps_its_claim(backend: Backend) {
    // For more than three leases, and longer than the TTL.
    let env = [("WORKERS", "1"), ("TTL", "2")];
    let (slow, other) = (backend.process(&env).await, backend.process(&env).await);
    let first = slow.hold(slow.order("k").doing("block=3500")).await;
    slow.open_gate().await;
    other.order("k").await.replays(&first.await.unwrap().unwrap());
    assert_eq!(other.runs().await, 0);
}

#[actix_web::test]
async fn the_default_store_is_shared_by_workers_restarts_and_releases() {
    let home = tempfile::tempdir().unwrap();
    let start = async |mut command: Command| {
        Process::start(
            command.env("WORKERS", "4").env("HOME", home.path()).env_remove("XDG_CACHE_HOME"),
        )
        .await
    };
    let server = start(test_server()).await;
    let replies =
        join_all((0..16).map(|_| server.order("k").doing("sleep=50").into_future())).await;
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
    assert_eq!(server.runs().await, 1);
    drop(server);
    start(test_server()).await.order("k").await.replays(&replies[0]);

    let moved = copy_of_test_server(home.path());
    start(Command::new(&moved)).await.order("k").await.replays(&replies[0]);
    let renamed = home.path().join("another");
    fs::rename(moved, &renamed).unwrap();
    start(Command::new(renamed)).await.order("k").await.ran(201);
}

#[actix_web::test]
async fn the_default_folder_of_version_1_stays_the_store() {
    let (home, release) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let program = copy_of_test_server(release.path());
    let digest = hex::encode(&Sha256::digest(program.to_str().unwrap())[..8]);
    let folder = home.path().join(format!("actix-web-idempotency/test_server-{digest}"));
    let earlier = Process::start(test_server().env("STORE", folder)).await;
    let first = earlier.order("k").await.ran(201);
    let held = earlier.hold(earlier.order("held")).await;

    let start = async |mut command: Command| {
        Process::start(command.env("XDG_CACHE_HOME", home.path())).await
    };
    start(Command::new(program)).await.order("k").await.replays(&first);
    let moved = start(test_server()).await;
    moved.order("k").await.replays(&first);
    let waiter = tokio::spawn(moved.order("held").into_future());
    pause(100).await;
    earlier.open_gate().await;
    waiter.await.unwrap().replays(&held.await.unwrap().unwrap());
}
