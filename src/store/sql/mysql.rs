//! The MySQL and MariaDB store.

use std::time::Duration;

use bytes::Bytes;
use sqlx::{Executor, MySql, MySqlConnection, MySqlPool, mysql::MySqlPoolOptions};

use super::{
    driver::{Driver, Output, connect, output_of},
    server::Sql,
    statements::{Dialect, LOST, Statements},
};
use crate::store::{
    contract::{Store, forward_store},
    error::Error,
    lease::{LeaseStore, server::ROUND_TRIP_LIMIT},
};

/// Without gap locks, claims on different keys never wait for each other.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                       SET SESSION autocommit = 1, innodb_lock_wait_timeout = 2";

const DIALECT: Dialect = Dialect {
    // Whatever the session's time zone.
    now: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
    long_ago: "0",
    milliseconds: "",
    bytes: ["x'", "'"],
    first_parameter: "?",
    skip_locked: " FOR UPDATE SKIP LOCKED",
    transaction: ["BEGIN; ", "; COMMIT"],
    insert: ["INSERT IGNORE", ""],
    rows: ["SELECT ", " UNION ALL SELECT ", ""],
    // An update cannot fail for want of a row. Here the second of two rows always meets one, which has
    // no owner if the first made it. An overflow is an error in every `sql_mode`, and quotes its expression.
    receipt: |statements, lease, record, ttl| {
        let (id, owner) = (statements.bytes(lease.id.as_bytes()), statements.bytes(&lease.owner));
        format!(
            "INSERT INTO {} (id, expires_at, data) VALUES ({id}, 0, 0), ({id}, 1, 0) ON DUPLICATE KEY UPDATE \
             owner = IF(LENGTH('{LOST}') * (NOT (owner <=> {owner} AND (lease_until IS NOT NULL OR VALUES(expires_at)))) \
             + 18446744073709551615, owner, NULL), {}",
            statements.table,
            statements.record_columns(lease, record, ttl)
        )
    },
    has_one_writer: false,
    time_limit: ROUND_TRIP_LIMIT,
};

/// Keeps records in the table `idempotency_records`, on MySQL 8 or MariaDB 10.6 and later.
///
/// With a [`Receipt`](crate::Receipt), a handler's writes and its record commit together.
///
/// ```no_run
/// use actix_web_idempotency::{Idempotency, store::MySqlStore};
///
/// # async fn start() -> Result<(), Box<dyn std::error::Error>> {
/// let store = MySqlStore::connect("mysql://shop@127.0.0.1/shop").await?;
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct MySqlStore(LeaseStore<Sql>);

impl MySqlStore {
    /// The SQL that creates the table, for apps that run their own migrations.
    pub const SCHEMA: &str = include_str!("mysql.sql");

    /// Connects to `mysql://user:password@host/database`, and creates the table if it is missing. TLS
    /// needs the feature `sql-tls`.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        let options = MySqlPoolOptions::new().after_connect(|connection, _| {
            Box::pin(async { connection.execute(SESSION).await.map(drop) })
        });
        let pool = connect(options, url.as_ref().parse(), "MySQL").await?;
        let options = pool.connect_options();
        let database = options
            .get_database()
            .ok_or_else(|| Error::unavailable("the MySQL URL names no database"))?;
        let name = format!(
            "the MySQL store at {}:{}, database {database}",
            options.get_host(),
            options.get_port()
        );
        create_table(&pool)
            .await
            .map_err(|error| Error::unavailable(format!("{name}: {error}")))?;
        let statements = Statements {
            dialect: &DIALECT,
            table: "idempotency_records".to_owned(),
            is_read_committed: true,
        };
        Ok(Self(LeaseStore::new(Sql::start(&pool, statements, name)?)))
    }

    /// Sets how long a dead process's keys stay busy. The default is 15 s.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(self, length: Duration) -> Self {
        Self(self.0.lease(length))
    }
}

async fn create_table(pool: &MySqlPool) -> sqlx::Result<()> {
    // Asked first, because even `IF NOT EXISTS` needs the right to create.
    if pool.execute("SELECT 1 FROM idempotency_records LIMIT 0").await.is_err() {
        pool.execute(MySqlStore::SCHEMA).await?;
    }
    pool.close().await;
    Ok(())
}

impl Store for MySqlStore {
    forward_store!(|this| this.0);
}

impl Driver for MySql {
    async fn query(
        connection: &mut MySqlConnection,
        sql: String,
        bytes: Option<Bytes>,
    ) -> sqlx::Result<Output> {
        output_of!(connection, sql, bytes).await
    }
}
