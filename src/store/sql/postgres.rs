//! The Postgres store.

use std::{any::Any, time::Duration};

use sqlx::{AssertSqlSafe, Connection, PgPool, PgTransaction, Postgres};

use super::{
    driver::{Driver, connect, query_method},
    server::Sql,
    statements::{Dialect, LOST, Statements},
};
use crate::store::{
    contract::{Hold, Store, forward_store},
    error::Error,
    expiry::millis,
    lease::{
        LeaseStore,
        hold::LeaseHold,
        server::{Lease, ROUND_TRIP_LIMIT},
    },
};

/// Any number that no other user of advisory locks picks.
const SCHEMA_LOCK: i64 = 0x6964_656d_706f_7465;

const DIALECT: Dialect = Dialect {
    now: "statement_timestamp()",
    long_ago: "'-infinity'",
    milliseconds: " * interval '1 ms'",
    // Whatever `standard_conforming_strings` says.
    bytes: [r"E'\\x", "'::bytea"],
    first_parameter: "$1",
    skip_locked: " FOR UPDATE SKIP LOCKED",
    // The statements of one message are a transaction.
    transaction: [
        "set transaction isolation level read committed; set local lock_timeout = '1500ms'; ",
        "",
    ],
    insert: ["INSERT", " ON CONFLICT DO NOTHING"],
    rows: ["VALUES (", "), (", ")"],
    receipt: |statements, lease, record, expiry| {
        complete_or_fail(
            statements,
            &statements.held_by(lease),
            record,
            expiry,
            &idle_limit(lease).to_string(),
        )
    },
    read_many: Some(|select| {
        let ids = "SELECT substring($1::bytea FROM n FOR 32) AS id FROM generate_series(1, length($1::bytea), 32) AS n";
        format!("SELECT found.* FROM ({ids}) AS wanted, LATERAL ({select} LIMIT 1) AS found")
    }),
    has_one_writer: false,
    time_limit: ROUND_TRIP_LIMIT,
};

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
    pub const SCHEMA: &str = include_str!("postgres.sql");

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
        let table = find_or_create_table(&pool, schema).await;
        let table =
            table.map_err(|error| Error::unavailable(format!("Postgres at {place}: {error}")))?;
        let description = format!("the Postgres store at {place}, table {table}");
        let mut server = Sql::start(&pool, Statements { dialect: &DIALECT, table }, description)?;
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

impl Driver for Postgres {
    query_method!();
}

/// Ends the claim inside a handler's transaction, and fails if the claim is lost. The timeout frees the
/// row's lock if the holder freezes or is cut off before its commit. All four are SQL expressions.
fn complete_or_fail(
    statements: &Statements,
    claim: &str,
    record: &str,
    expiry: &str,
    idle_ms: &str,
) -> String {
    format!(
        "WITH done AS ({} RETURNING 1) SELECT set_config('idle_in_transaction_session_timeout', {idle_ms}::text, true), \
         CAST(CASE count(*) WHEN 1 THEN '1' ELSE '{LOST}' END AS int) FROM done",
        statements.complete(claim, record, expiry)
    )
}

fn idle_limit(lease: &Lease) -> i32 {
    i32::try_from(millis(lease.length)).unwrap_or(i32::MAX)
}

/// The app's pool, if the store is a `PostgresStore`.
pub(crate) fn pool_of(store: &dyn Store) -> Option<&PgPool> {
    store.transactions()?.downcast_ref()
}

/// Commits a handler's transaction, together with the record that ends its claim, if any.
pub(crate) async fn commit(
    mut transaction: PgTransaction<'static>,
    record: Option<(&mut dyn Hold, &[u8], Duration)>,
) -> Result<(), Error> {
    // A savepoint that fails or is cancelled makes sqlx roll back the whole transaction.
    if !transaction.is_in_transaction() {
        return Err(Error::unavailable("it was rolled back inside the handler"));
    }
    let Some((hold, record, ttl)) = record else {
        // After a failed statement, COMMIT rolls back and reports no error.
        sqlx::query("SELECT").execute(&mut *transaction).await.map_err(Error::unavailable)?;
        return transaction.commit().await.map_err(Error::unavailable);
    };
    let hold: &mut LeaseHold<Sql> =
        (hold as &mut dyn Any).downcast_mut().ok_or(Error::ClaimLost)?;
    let expiry = format!("{} + $4{}", DIALECT.now, DIALECT.milliseconds);
    let sql =
        complete_or_fail(&hold.server().statements, "id = $1 AND owner = $2", "$3", &expiry, "$5");
    let completion =
        (sqlx::query(AssertSqlSafe(sql)).bind(hold.lease.id.as_bytes()).bind(hold.lease.owner))
            .bind(record)
            .bind(millis(hold.record_ttl(ttl)) as i64)
            .bind(idle_limit(&hold.lease));
    completion.execute(&mut *transaction).await.map_err(Error::unavailable)?;
    transaction.commit().await.map_err(Error::unavailable)?;
    hold.ended();
    Ok(())
}
