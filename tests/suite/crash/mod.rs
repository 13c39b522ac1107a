//! Three server processes under concurrent retries, with kills and resets at random instants.
//!
//! `CRASH_KILLS` and `CRASH_KEYS` set the least length, and `CRASH_SEED` the random choices.

#[cfg(feature = "redis")]
mod failover;
mod ledger;
mod power;
mod volume;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    time::Instant,
};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::Signal;

use self::ledger::Ledger;
use crate::support::{Backend, Process, Reply, pause, reset, test_server, until};

on_stores!([file, redis, postgres, sqlite, mariadb][no_key_runs_twice_unnoticed, a_rolling_restart_cuts_no_handler_off]);

async fn no_key_runs_twice_unnoticed(backend: Backend) {
    Storm::run(&backend, "/orders", &[]).await;
}

#[actix_web::test]
async fn nor_with_a_wrapped_marker() {
    Storm::run(&Backend::file().await, "/orders", &[("WRAP", "1")]).await;
}

/// The ledger allows a second run only after a kill, and here there is none.
async fn a_rolling_restart_cuts_no_handler_off(backend: Backend) {
    Storm::run(&backend, "/orders", &[("DRAIN", "1"), ("LEASE_MS", "15000")]).await;
}

#[cfg(feature = "postgres")]
#[actix_web::test]
async fn with_tx_each_key_has_exactly_one_order() {
    let backend = Backend::postgres().await;
    let pool = crate::postgres::with_orders(&backend.place).await;
    let answers = Storm::run(&backend, "/tx", &[]).await;
    let rows: Vec<(String, i64)> =
        sqlx::query_as("SELECT key, id FROM orders").fetch_all(&pool).await.unwrap();
    println!("{} order rows", rows.len());
    assert_eq!(rows.len(), answers.len());
    assert!(rows.iter().all(|(key, id)| answers[key].json()["id"] == *id));
}

#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod with_a_receipt {
    use super::{Backend, Storm};
    use crate::receipts::Orders;

    on_stores!([postgres, sqlite, mariadb, mysql][each_key_has_exactly_one_order]);

    async fn each_key_has_exactly_one_order(backend: Backend) {
        let orders = Orders::create(&backend).await;
        let answers =
            Storm::run(&backend, "/receipt", &[("DATABASE", &backend.place), ("LEASE_MS", "2500")])
                .await;
        let rows = orders.take().await;
        println!("{} order rows", rows.len());
        assert_eq!(rows.len(), answers.len());
        assert!(rows.iter().all(|(id, key)| answers[key].json()["id"] == *id));
    }
}

mod in_steps {
    use super::{Backend, Storm};

    on_stores!([file, memory, redis, postgres, sqlite, mariadb][no_finished_step_runs_again]);

    async fn no_finished_step_runs_again(backend: Backend) {
        for (key, reply) in Storm::run(&backend, "/steps", &[]).await {
            assert!(
                reply.json().as_array().unwrap().iter().all(|value| value[0] == key),
                "{key} saw another's value"
            );
        }
    }
}

fn parameter(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

struct Storm<'a> {
    path: &'a str,
    ledger: Ledger,
    servers: RefCell<Vec<Process>>,
    random: RefCell<StdRng>,
    answers: RefCell<HashMap<String, Reply>>,
}

impl Storm<'_> {
    /// Returns each key's one answer.
    async fn run(backend: &Backend, path: &str, env: &[(&str, &str)]) -> HashMap<String, Reply> {
        let (kills, keys) = (parameter("CRASH_KILLS", 12), parameter("CRASH_KEYS", 300));
        let random = RefCell::new(StdRng::seed_from_u64(parameter("CRASH_SEED", 1)));
        let (servers, answers) = Default::default();
        let storm = Storm { path, ledger: Ledger::new(), servers, random, answers };
        // The memory store is one process's, and ends with it.
        let is_alone = backend.place == "memory://";
        let start = async || {
            let mut command = test_server();
            command.env("STORE", &backend.place).envs(env.iter().copied());
            Process::start_with_ledger(&mut command, Some(storm.ledger.file())).await
        };
        *storm.servers.borrow_mut() =
            join_all((0..if is_alone { 1 } else { 3 }).map(|_| start())).await;

        let is_gentle = env.contains(&("DRAIN", "1"));
        let (started, is_over) = (Cell::new(0), Cell::new(false));
        let killer = async {
            for kill in 1..=kills {
                // Kills are spread over the keys.
                while started.get() < kill * keys / kills {
                    pause(1).await;
                }
                if is_alone {
                    continue;
                }
                let (fresh, victim) = (start().await, storm.below(3) as usize);
                pause(storm.below(30)).await;
                let mut victim = std::mem::replace(&mut storm.servers.borrow_mut()[victim], fresh);
                if is_gentle {
                    victim.runs().await;
                    victim.signal(Signal::TERM);
                    assert!(victim.exit().await.success());
                } else {
                    // So that at least one kill lands inside a handler.
                    if kill == 1 {
                        let key = format!("key-{}", started.replace(started.get() + 1));
                        tokio::spawn(victim.order(&key).to(path).doing("hold").try_send());
                        until("it has started", async || storm.ledger.started().contains(&key))
                            .await;
                        storm.ledger.note("lost", &key, victim.pid().as_raw_pid());
                    }
                    storm.ledger.note("kill", "-", victim.pid().as_raw_pid());
                }
            }
            is_over.set(true);
        };
        let lane = async |_| {
            while !is_over.get() {
                let key = format!("key-{}", started.replace(started.get() + 1));
                join(storm.insist(&key, 0), storm.insist(&key, 15)).await;
            }
        };
        join(killer, join_all((0..32).map(lane))).await;

        let all = (0..started.get()).map(|index| format!("key-{index}"));
        stream::iter(all).for_each_concurrent(16, async |key| storm.insist(&key, 0).await).await;
        let repeats =
            if path == "/steps" { storm.ledger.check_steps() } else { storm.ledger.check() };
        assert_eq!(repeats > 0, !is_gentle, "runs that were cut short");
        storm.answers.into_inner()
    }

    fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().random_range(0..limit.max(1))
    }

    /// Retries one key on any server until there is an answer, which must be the key's only one.
    async fn insist(&self, key: &str, most_delay: u64) {
        pause(self.below(most_delay)).await;
        let started = Instant::now();
        while started.elapsed().as_secs() < 120 {
            let (call, pid) = {
                let servers = self.servers.borrow();
                let server = &servers[self.below(servers.len() as u64) as usize];
                let mishaps = ["fail=a", "fail=b", "fail=c", "panic=a", "panic=b", "panic=c"];
                let mishap = mishaps
                    .get(self.below(20) as usize)
                    .filter(|_| self.path == "/steps")
                    .unwrap_or(&"");
                let call = server.order(key).to(self.path).doing(&format!(
                    "sleep={} then={} {mishap}",
                    self.below(20),
                    self.below(5)
                ));
                (call, server.pid().as_raw_pid())
            };
            if self.below(8) == 0 {
                if let Ok(socket) = call.write(usize::MAX).await {
                    pause(self.below(10)).await;
                    reset(socket);
                }
                self.ledger.note("reset", key, pid);
                continue;
            }
            match call.try_send().await {
                Err(_) => self.ledger.note("lost", key, pid),
                Ok(reply) if matches!(reply.status, 409 | 502 | 503) => {}
                Ok(reply) => {
                    self.ledger.note("answer", key, pid);
                    let mut answers = self.answers.borrow_mut();
                    let first = answers.entry(key.to_owned()).or_insert_with(|| reply.clone());
                    assert_eq!(reply.status, 201, "{key}");
                    return assert_eq!(reply.body, first.body, "{key} has two answers");
                }
            }
        }
        panic!("{key} got no answer");
    }
}
