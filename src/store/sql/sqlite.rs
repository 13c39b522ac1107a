//! The SQLite store.

use std::{path::Path, time::Duration};

use bytes::Bytes;
use sqlx::{
    Sqlite, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteSynchronous},
};
use tokio::time::{Instant, sleep};

use super::{
    driver::{Driver, Output, connect, output_of},
    server::Sql,
    statements::{Dialect, LOST, Statements},
};
use crate::store::{
    contract::{Store, forward_store},
    error::Error,
    lease::LeaseStore,
};

/// How long another writer is waited for.
const BUSY_LIMIT: Duration = Duration::from_secs(15);
/// SQLite's own pauses grow to 100 ms, in which the handlers run out of claimed requests.
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const SQLITE_BUSY: u32 = 5;

const DIALECT: Dialect = Dialect {
    now: "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    long_ago: "0",
    milliseconds: "",
    bytes: ["x'", "'"],
    first_parameter: "?",
    skip_locked: "",
    transaction: ["BEGIN IMMEDIATE; ", "; COMMIT"],
    insert: ["INSERT OR IGNORE", ""],
    rows: ["VALUES (", "), (", ")"],
    // An update cannot fail for want of a row. A path that is not one is an error that quotes it.
    receipt: |statements, lease, record, ttl| {
        let (table, held) = (&statements.table, statements.held_by(lease));
        format!(
            "INSERT INTO {table} (id, expires_at, data) \
             VALUES (coalesce((SELECT id FROM {table} WHERE {held}), json_extract('1', '{LOST}')), 0, x'') \
             ON CONFLICT (id) DO UPDATE SET {}",
            statements.record_columns(lease, record, ttl)
        )
    },
    has_one_writer: true,
    time_limit: BUSY_LIMIT,
};

/// Keeps records in the table `idempotency_records` of a SQLite file, which may be the app's own.
///
/// With a [`Receipt`](crate::Receipt), a handler's writes and its record commit together. The
/// processes of one host can share the file. Each commit is synced, and a busy file is waited for.
///
/// ```
/// use actix_web_idempotency::{Idempotency, store::SqliteStore};
///
/// # #[actix_web::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let dir = tempfile::tempdir()?;
/// let store = SqliteStore::connect(dir.path().join("shop.db")).await?;
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SqliteStore(LeaseStore<Sql>);

impl SqliteStore {
    /// The SQL that creates the table, for apps that run their own migrations.
    pub const SCHEMA: &str = include_str!("sqlite.sql");

    /// Opens the file, and creates it or the table if missing. It puts the file into WAL mode, so that
    /// replays do not wait for a writer.
    pub async fn connect(path: impl AsRef<Path>) -> Result<Self, Error> {
        if ["", ":memory:"].map(Path::new).contains(&path.as_ref()) {
            return Err(Error::unavailable(
                "the SQLite store needs a file, which its connections can share",
            ));
        }
        let path = std::path::absolute(path)?;
        let name = format!("the SQLite store in {}", path.display());
        let options = (SqliteConnectOptions::new().filename(path).create_if_missing(true))
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_LIMIT)
            // Once it is open. `wait_if_busy` takes over.
            .pragma("busy_timeout", "0");
        let pool = connect(Default::default(), Ok(options), &name).await?;
        prepare(&pool).await.map_err(|error| Error::unavailable(format!("{name}: {error}")))?;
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

async fn prepare(pool: &SqlitePool) -> sqlx::Result<()> {
    for sql in ["PRAGMA journal_mode = WAL", SqliteStore::SCHEMA] {
        let started = Instant::now();
        while let Err(error) = sqlx::raw_sql(sql).execute(pool).await {
            wait_if_busy(error, started).await?;
        }
    }
    pool.close().await;
    Ok(())
}

/// A statement that got no lock has done nothing, and can be tried again after this.
async fn wait_if_busy(error: sqlx::Error, started: Instant) -> sqlx::Result<()> {
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<u32>().ok());
    if code.is_none_or(|code| code & 0xff != SQLITE_BUSY) || started.elapsed() > BUSY_LIMIT {
        return Err(error);
    }
    sleep(rand::random_range(Duration::ZERO..BUSY_PAUSE)).await;
    Ok(())
}

impl Store for SqliteStore {
    forward_store!(|this| this.0);
}

impl Driver for Sqlite {
    async fn query(
        connection: &mut SqliteConnection,
        sql: String,
        bytes: Option<Bytes>,
    ) -> sqlx::Result<Output> {
        let started = Instant::now();
        loop {
            match output_of!(connection, &*sql, &bytes).await {
                Err(error) => wait_if_busy(error, started).await?,
                result => return result,
            }
        }
    }
}
