//! The store, and the table that it finds or creates.

use std::time::Duration;

use sqlx::{AssertSqlSafe, PgPool};

use super::dialect::DIALECT;
use crate::store::{
    contract::{Store, forward_store},
    error::Error,
    lease::LeaseStore,
    sql::{driver::connect, server::Sql, statements::Statements},
};

/// Any number that no other user of advisory locks picks.
const SCHEMA_LOCK: i64 = 0x6964_656d_706f_7465;

/// Keeps records in the table `idempotency_records`.
///
/// With a [`Receipt`](crate::Receipt) or [`Tx`](crate::postgres::Tx), a handler's writes and its record commit together. The store
/// opens a few connections of its own, with the pool's settings, so that busy handlers cannot starve it.
///
/// ```no_run
/// use actix_web_idempotency::{Idempotency, store::PostgresStore};
///
/// # async fn start(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// let store = PostgresStore::new(pool.clone()).await?;
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct PostgresStore(LeaseStore<Sql>);

impl PostgresStore {
    /// The SQL that creates the table, for apps that run their own migrations.
    pub const SCHEMA: &str = include_str!("schema.sql");

    /// Connects to `postgres://user:password@host/database`, for an app that does not use sqlx itself.
    /// TLS needs the feature `sql-tls`.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::new(connect(Default::default(), url.as_ref().parse(), "Postgres").await?).await
    }

    /// Uses the table that the pool's search path finds now, and creates it if there is none. Many
    /// processes may do so at once.
    pub async fn new(pool: PgPool) -> Result<Self, Error> {
        Self::start(pool, None).await
    }

    /// Uses the table in this schema, and creates whichever of the two is missing. The name is taken
    /// as it is, with its case.
    pub async fn in_schema(pool: PgPool, name: impl AsRef<str>) -> Result<Self, Error> {
        Self::start(pool, Some(name.as_ref())).await
    }

    /// Sets how long a dead process's keys stay busy. The default is 15 s.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(self, length: Duration) -> Self {
        Self(self.0.lease(length))
    }

    async fn start(pool: PgPool, schema: Option<&str>) -> Result<Self, Error> {
        let options = pool.connect_options();
        let database = options.get_database().unwrap_or(options.get_username());
        let place = format!("{}:{}, database {database}", options.get_host(), options.get_port());
        let failed = |error| Error::unavailable(format!("Postgres at {place}: {error}"));
        let table = find_or_create_table(&pool, schema).await.map_err(failed)?;
        let isolation = sqlx::query_scalar("SELECT current_setting('transaction_isolation')");
        let isolation: String = isolation.fetch_one(&pool).await.map_err(failed)?;
        // Under a stricter one claims would conflict. Behind a pooler a session's setting would leak.
        let is_read_committed = isolation == "read committed";
        let description = format!("the Postgres store at {place}, table {table}");
        let mut server = Sql::start(
            &pool,
            Statements { dialect: &DIALECT, table, is_read_committed },
            description,
        )?;
        server.transactions = Some(Box::new(pool));
        Ok(Self(LeaseStore::new(server)))
    }
}

impl Store for PostgresStore {
    forward_store!(|this| this.0);
}

/// Returns its name with its schema, so that no later search path matters.
async fn find_or_create_table(pool: &PgPool, schema: Option<&str>) -> sqlx::Result<String> {
    const FIND: &str = "SELECT relnamespace::regnamespace || '.idempotency_records' FROM pg_class
        WHERE oid = to_regclass(concat(quote_ident($1) || '.', 'idempotency_records'))";
    let find = || sqlx::query_scalar(FIND).bind(schema);
    // Asked first, because even `IF NOT EXISTS` needs the right to create.
    if let Some(table) = find().fetch_optional(pool).await? {
        return Ok(table);
    }
    let mut transaction = pool.begin().await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)")
        .bind(SCHEMA_LOCK)
        .execute(&mut *transaction)
        .await?;
    if let Some(schema) = schema {
        let enter = "SELECT set_config('search_path', quote_ident($1), true), to_regnamespace(quote_ident($1)) IS NOT NULL";
        let (quoted, exists): (String, bool) =
            sqlx::query_as(enter).bind(schema).fetch_one(&mut *transaction).await?;
        if !exists {
            sqlx::raw_sql(AssertSqlSafe(format!("CREATE SCHEMA {quoted}")))
                .execute(&mut *transaction)
                .await?;
        }
    }
    sqlx::Executor::execute(&mut *transaction, PostgresStore::SCHEMA).await?;
    let table = find().fetch_one(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(table)
}
