//! What is particular to Postgres, and `Tx`.

use std::{sync::Arc, time::Duration};

use actix_web_idempotency::{
    RecordId,
    store::{Claim, PostgresStore, Store},
};
use futures_util::future::join_all;
use log::Level;
use rustix::process::Signal;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    Backend, Process, Server, Spelling, logs, pause, services::Service, shop, test_server, until,
};

/// Adds the table that the shop's `/tx` writes to.
pub(crate) async fn with_orders(url: &str) -> PgPool {
    let pool = PgPool::connect(url).await.unwrap();
    let table = "CREATE TABLE orders (
        id bigserial PRIMARY KEY, key text, parent bigint REFERENCES orders DEFERRABLE INITIALLY DEFERRED)";
    sqlx::query(table).execute(&pool).await.unwrap();
    pool
}

struct Database {
    backend: Backend,
    pool: PgPool,
}

impl Database {
    async fn new() -> Self {
        let backend = Backend::postgres().await;
        Self { pool: with_orders(&backend.place).await, backend }
    }

    /// Keep all three alive: their `Tx` share a pool, whose connections die with the worker that made them.
    fn shops(&self) -> [(Server, &'static str); 3] {
        let builder = self.backend.builder();
        [
            (Server::shop(builder.clone(), Spelling::Data), "a"),
            (Server::shop(builder.clone(), Spelling::Wrap), "b"),
            (Server::shop(builder.at_routes_only(), Spelling::Wrap), "c"),
        ]
    }

    /// The orders made since the last call.
    async fn take_orders(&self) -> Vec<i64> {
        sqlx::query_scalar("DELETE FROM orders RETURNING id").fetch_all(&self.pool).await.unwrap()
    }

    async fn has_only(&self, reply: &crate::support::Reply) {
        assert_eq!(self.take_orders().await, [reply.json()["id"].as_i64().unwrap()]);
    }
}

#[actix_web::test]
async fn tx_commits_a_success_with_its_record() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        for status in [201, 303] {
            let call = shop.order(&format!("{key}{status}")).to("/tx");
            let first = call.clone().doing(&format!("status={status}")).await.ran(status);
            call.await.replays(&first);
            let same =
                "SELECT count(*) FROM orders o JOIN idempotency_records r ON o.xmin = r.xmin";
            assert_eq!(
                sqlx::query_scalar::<_, i64>(same).fetch_one(&database.pool).await.unwrap(),
                1
            );
            database.has_only(&first).await;
        }
    }
}

#[actix_web::test]
async fn tx_rolls_a_4xx_back_and_records_it() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        let first = shop.order(key).to("/tx").doing("status=402 swallow").await.ran(402);
        shop.order(key).to("/tx").await.replays(&first);
        assert!(database.take_orders().await.is_empty());
    }
}

#[actix_web::test]
async fn tx_rolls_a_5xx_back() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        shop.order(key).to("/tx").doing("status=500").await.ran(500);
        database.has_only(&shop.order(key).to("/tx").await.recovered(201)).await;
    }
}

#[actix_web::test]
async fn tx_rolls_a_panic_back() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        assert!(shop.order(key).to("/tx").doing("panic").try_send().await.is_err());
        database.has_only(&shop.order(key).to("/tx").await.recovered(201)).await;
    }
}

#[actix_web::test]
async fn tx_rolls_back_after_a_lost_lease() {
    let database = Database::new().await;
    let (frozen, next) = (database.backend.process(&[]).await, database.backend.shop());
    let stale = frozen.hold(frozen.order("k").to("/tx")).await;
    frozen.signal(Signal::STOP);
    let second = next.order("k").to("/tx").await.recovered(201);
    frozen.signal(Signal::CONT);
    frozen.open_gate().await;
    assert_eq!(stale.await.unwrap().unwrap().status, 500);
    frozen.order("k").to("/tx").await.replays(&second);
    database.has_only(&second).await;
}

#[actix_web::test]
async fn a_failed_commit_is_never_the_handlers_success() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        // A deferred constraint, an ignored error, a failed savepoint, and a `Tx` given away.
        for script in ["orphan", "swallow", "swallow savepoint", "leak"] {
            let keyed = shop.order(&format!("{key}{}", script.replace(' ', "-")));
            for (call, is_told) in [(keyed, true), (shop.unkeyed(), false)] {
                let failed = call.clone().to("/tx").doing(script).await.ran(500);
                assert_eq!(failed.header("location"), None);
                let retry = call.to("/tx").await;
                assert_eq!(retry.json()["recovery"], is_told);
                database.has_only(&retry).await;
            }
        }
    }
}

#[actix_web::test]
async fn tx_commits_without_a_key_or_a_scope() {
    let database = Database::new().await;
    for (shop, key) in &database.shops() {
        for call in
            [shop.unkeyed(), shop.unkeyed().method("GET"), shop.order(key).without("authorization")]
        {
            call.clone().to("/tx").doing("status=400").await.ran(400);
            database.has_only(&call.to("/tx").await.ran(201)).await;
        }
    }
}

#[actix_web::test]
async fn tx_on_another_store_explains_itself() {
    assert_eq!(Backend::memory().await.shop().order("k").to("/tx").await.status, 500);
    assert!(logs::has(Level::Error, &["`Tx`", "PostgresStore"]));
}

#[actix_web::test]
async fn a_pool_of_two_serves_fifty_at_once() {
    let database = Database::new().await;
    let pool =
        PgPoolOptions::new().max_connections(2).connect(&database.backend.place).await.unwrap();
    let shop = Server::shop(
        shop::builder().store(PostgresStore::new(pool).await.unwrap()),
        Spelling::Data,
    );
    for (path, keys) in [("/orders", 50), ("/orders", 1), ("/tx", 50), ("/tx", 5)] {
        let call = |index| {
            let (key, status) = (index % keys, if index % keys == 3 { 400 } else { 201 });
            shop.order(&format!("{keys}-{key}"))
                .to(path)
                .doing(&format!("sleep=10 status={status}"))
        };
        let replies = join_all((0..50).map(|index| call(index).into_future())).await;
        assert!(replies.iter().all(|reply| matches!(reply.status, 201 | 400)));
    }
    assert_eq!((shop.runs().await, database.take_orders().await.len()), (106, 53));
}

#[actix_web::test]
async fn claims_do_not_conflict_where_serializable_is_the_default() {
    let server = Service::postgres(&["default_transaction_isolation=serializable"]).await;
    let backend = Backend::at(server.postgres_url(), Arc::new(server)).await;
    let shops = [backend.process(&[]).await, backend.process(&[]).await];
    let call = |index: usize| shops[index % 2].order(&(index / 2).to_string()).into_future();
    assert!(join_all((0..200).map(call)).await.iter().all(|reply| reply.status == 201));
    assert_eq!(shops[0].runs().await + shops[1].runs().await, 100);
    assert!(!Service::of(&backend).log().contains("could not serialize"));
}

#[actix_web::test]
async fn a_table_that_was_small_is_not_read_whole_once_it_has_grown() {
    let server = Service::postgres(&["autovacuum=off"]).await;
    let Backend { store, place, .. } = &Backend::at(server.postgres_url(), Arc::new(server)).await;
    let admin = PgPoolOptions::new().max_connections(1).connect(place).await.unwrap();
    let run = async |sql| sqlx::raw_sql(sql).execute(&admin).await.unwrap();
    let look = async |times| {
        for _ in 0..times {
            assert_eq!(store.peek(RecordId::from([7; 32])).await.unwrap(), None);
        }
    };
    run("INSERT INTO idempotency_records (id, expires_at, data) VALUES ('', 'infinity', ''); ANALYZE").await;
    look(20).await;
    run("INSERT INTO idempotency_records (id, expires_at, data)
         SELECT sha256(int4send(n)), 'infinity', '' FROM generate_series(1, 2000) n")
    .await;
    look(1000).await;

    // A session reports its counts when it ends.
    run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
         WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()")
    .await;
    let scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'idempotency_records'";
    let scans: i64 = sqlx::query_scalar(scans).fetch_one(&admin).await.unwrap();
    assert!((20..500).contains(&scans), "{scans}");
}

#[actix_web::test]
async fn a_claim_that_commits_after_its_time_limit_is_still_its_owners() {
    let Database { backend: _backend, pool } = Database::new().await;
    let slow = "
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2.5); RETURN NEW; END';
        CREATE TRIGGER slow AFTER INSERT ON idempotency_records FOR EACH ROW EXECUTE FUNCTION slow()";
    sqlx::raw_sql(slow).execute(&pool).await.unwrap();
    let store = PostgresStore::new(pool).await.unwrap();
    let shop = Server::shop(shop::builder().store(store).wait(Duration::ZERO), Spelling::Data);
    let first = shop.order("k").await.ran(201);
    shop.order("k").await.replays(&first);
}

#[actix_web::test]
async fn many_processes_create_the_table_at_once() {
    let server = Service::postgres(&[]).await;
    let pool = PgPool::connect(&server.postgres_url()).await.unwrap();
    for _ in 0..3 {
        let start =
            async |_| Process::start(test_server().env("STORE", server.postgres_url())).await;
        for (index, shop) in join_all((0..8).map(start)).await.iter().enumerate() {
            assert_eq!(shop.order("k").await.is_replay(), index > 0);
        }
        sqlx::query("DROP TABLE idempotency_records").execute(&pool).await.unwrap();
    }
}

#[actix_web::test]
async fn an_app_with_its_own_migrations_needs_no_right_to_create() {
    let server = Service::postgres(&[]).await;
    let admin = PgPool::connect(&server.postgres_url()).await.unwrap();
    let migration = format!(
        "CREATE SCHEMA billing; SET search_path = billing; {} CREATE ROLE app LOGIN;
         GRANT USAGE ON SCHEMA billing TO app; GRANT SELECT, INSERT, UPDATE, DELETE ON idempotency_records TO app",
        PostgresStore::SCHEMA
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(migration)).execute(&admin).await.unwrap();
    let options = PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async {
            sqlx::query("SET search_path = billing").execute(connection).await.map(drop)
        })
    });
    let pool = options.connect(&server.postgres_url().replace("shop@", "app@")).await.unwrap();
    let store = PostgresStore::new(pool).await.unwrap().lease(Duration::from_secs(1));
    let shop = Server::shop(shop::builder().store(store).wait(Duration::ZERO), Spelling::Data);
    let first = shop.hold(shop.order("k")).await;
    // The keeper's own connections find the table too.
    pause(1500).await;
    shop.order("k").await.refused(409, "request_in_progress");
    shop.open_gate().await;
    first.await.unwrap().unwrap().ran(201);
}

#[actix_web::test]
async fn a_first_request_is_two_statements_and_a_replay_one() {
    let server = Service::postgres(&["log_statement=all"]).await;
    let backend = Backend::at(server.postgres_url(), Arc::new(server)).await;
    with_orders(&backend.place).await;
    let (shop, server) = (backend.shop(), Service::of(&backend));
    until("the first sweep is over", async || server.log().contains("SKIP LOCKED")).await;
    let statements = || {
        let log = server.log();
        let is_ours = |entry: &&str| {
            !["BEGIN", "COMMIT", "INTO orders"].iter().any(|word| entry.contains(word))
        };
        log.split("LOG:  ")
            .filter(|e| e.starts_with("execute") || e.starts_with("statement"))
            .filter(is_ours)
            .count()
    };
    for (path, expected) in [("/orders", 2), ("/orders", 1), ("/tx", 2), ("/tx", 1)] {
        let before = statements();
        assert_eq!(shop.order("k").to(path).await.status, 201);
        assert_eq!(statements() - before, expected, "{path}: {}", server.log());
    }
}

#[actix_web::test]
async fn expired_rows_are_deleted_and_rows_of_format_1_open() {
    let Database { backend, pool } = Database::new().await;
    let rows = r"
        INSERT INTO idempotency_records (id, expires_at, data)
        SELECT sha256(int4send(n)), now(), '' FROM generate_series(1, 3500) n;
        INSERT INTO idempotency_records (id, lease_until, expires_at, data) VALUES
            (decode(repeat('01', 32), 'hex'), NULL, 'infinity', 'sealed'),
            (decode(repeat('02', 32), 'hex'), '-infinity', now() + '1 hour', 'trace')";
    sqlx::raw_sql(rows).execute(&pool).await.unwrap();
    backend.shop().order("k").to("/brief").await.ran(201);
    let count = async || {
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM idempotency_records")
            .fetch_one(&pool)
            .await
    };
    until("only the live rows are left", async || count().await.unwrap() == 2).await;

    let claim =
        |byte| backend.store.claim(RecordId::from([byte; 32]), b"", Duration::from_secs(60));
    assert!(matches!(claim(1).await, Ok(Claim::Recorded(record)) if record == "sealed"));
    assert!(matches!(claim(2).await, Ok(Claim::Interrupted { trace, .. }) if trace == "trace"));
}

#[actix_web::test]
async fn a_locked_table_costs_few_connections_and_leaves_no_trace() {
    let Database { backend, pool: admin } = Database::new().await;
    let url = format!("{}?application_name=shop", backend.place);
    let pool = PgPoolOptions::new().max_connections(1).connect(&url).await.unwrap();
    let store = PostgresStore::new(pool).await.unwrap().lease(Duration::from_millis(200));
    let shop = Server::shop(shop::builder().store(store), Spelling::Data);
    shop.order("prepares-the-claim").await.ran(201);

    let mut migration = admin.begin().await.unwrap();
    sqlx::query("LOCK idempotency_records").execute(&mut *migration).await.unwrap();
    shop.order("k").await.refused(503, "store_unavailable");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'shop' AND query LIKE '%standing%' AND wait_event_type = 'Lock'";
    assert!(sqlx::query_scalar::<_, i64>(waiting).fetch_one(&admin).await.unwrap() <= 1);
    migration.commit().await.unwrap();
    shop.order("k").await.ran(201);
}

#[actix_web::test]
async fn a_tx_frozen_just_before_its_commit_frees_its_key() {
    let database = Database::new().await;
    // Gives the test time to freeze the holder while its record is written and not committed.
    let slow = "
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE UPDATE ON idempotency_records FOR EACH ROW
            WHEN (NEW.lease_until IS NULL) EXECUTE FUNCTION slow()";
    sqlx::raw_sql(slow).execute(&database.pool).await.unwrap();
    let frozen = database.backend.process(&[]).await;
    let stale = tokio::spawn(frozen.order("k").to("/tx").into_future());
    let sleeping = || sqlx::query("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    until("the record is being written", async || {
        sleeping().fetch_optional(&database.pool).await.unwrap().is_some()
    })
    .await;
    frozen.signal(Signal::STOP);

    let second = database.backend.shop().order("k").to("/tx").settled().await.recovered(201);
    frozen.signal(Signal::CONT);
    assert_eq!(stale.await.unwrap().status, 500);
    database.has_only(&second).await;
}

#[actix_web::test]
async fn leases_are_renewed_after_the_credentials_change() {
    let Database { backend, pool: admin } = Database::new().await;
    let as_admin = async |sql| sqlx::raw_sql(sql).execute(&admin).await.unwrap();
    as_admin("CREATE ROLE one LOGIN SUPERUSER; CREATE ROLE two LOGIN SUPERUSER").await;
    let pool = PgPool::connect(&backend.place.replace("shop@", "one@")).await.unwrap();
    let store = PostgresStore::new(pool.clone()).await.unwrap().lease(Duration::from_secs(1));
    let shop = Server::shop(shop::builder().store(store).wait(Duration::ZERO), Spelling::Data);
    let first = shop.hold(shop.order("k")).await;

    pool.set_connect_options((*pool.connect_options()).clone().username("two"));
    as_admin("ALTER ROLE one NOLOGIN").await;
    as_admin("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'one'").await;
    pause(1500).await;
    shop.order("k").await.refused(409, "request_in_progress");
    shop.open_gate().await;
    first.await.unwrap().unwrap().ran(201);
}

#[actix_web::test]
async fn neither_stalled_uploads_nor_slow_handlers_block_the_store() {
    let database = Database::new().await;
    let shop = database.backend.shop();
    let first = shop.order("old").to("/tx").await.ran(201);
    let mut stalled = Vec::new();
    for path in ["/tx/first", "/tx/last"].repeat(10) {
        stalled.push(shop.unkeyed().to(path).body(vec![b'x'; 1000]).write(10).await.unwrap());
    }
    pause(1200).await;
    shop.order("beside-uploads").to("/tx").await.ran(201);
    for socket in &mut stalled {
        let mut line = [0; 12];
        socket.write_all(&[b'x'; 990]).await.and(socket.read_exact(&mut line).await).unwrap();
        assert_eq!(&line, b"HTTP/1.1 200");
    }

    // As many as the pool has connections.
    let mut slow = Vec::new();
    for key in 0..10 {
        slow.push(shop.hold(shop.order(&key.to_string()).to("/tx")).await);
    }
    shop.order("old").to("/tx").await.replays(&first);
    shop.order("beside-handlers").await.ran(201);
    shop.open_gate().await;
    assert!(join_all(slow).await.into_iter().all(|reply| reply.unwrap().unwrap().status == 201));
}

#[actix_web::test]
#[ignore = "takes 30 s"]
async fn an_upload_that_stalls_inside_a_transaction_is_broken_off() {
    let database = Database::new().await;
    let shop = database.backend.shop();
    assert_eq!(shop.unkeyed().to("/tx").body(vec![0; 1000]).status_line(10).await, "HTTP/1.1 400");
    assert!(database.take_orders().await.is_empty());
}

#[actix_web::test]
async fn a_handler_may_change_its_search_path_and_its_role() {
    let Database { backend, pool } = Database::new().await;
    let store = PostgresStore::in_schema(pool.clone(), "Odd \"name\"; --").await.unwrap();
    assert!(store.describe().ends_with(r#"table "Odd ""name""; --".idempotency_records"#));
    let grants = r#"CREATE ROLE tenant; GRANT USAGE ON SCHEMA "Odd ""name""; --" TO tenant;
        GRANT SELECT, INSERT, UPDATE ON idempotency_records, "Odd ""name""; --".idempotency_records TO tenant"#;
    sqlx::raw_sql(grants).execute(&pool).await.unwrap();
    for shop in &[backend.shop(), Server::shop(shop::builder().store(store), Spelling::Data)] {
        for (key, setting) in [("path", "search_path = elsewhere"), ("role", "ROLE tenant")] {
            let first = shop.order(key).to("/tx").header("x-set", setting).await.ran(201);
            shop.order(key).to("/tx").await.replays(&first);
        }
    }
}
