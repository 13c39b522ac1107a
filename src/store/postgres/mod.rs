//! The Postgres store.

mod commands;

use std::{any::Any, fmt, sync::Arc, time::Duration};

use sqlx::{Connection, PgPool, PgTransaction};

use self::commands::Postgres;
use super::{
    Claim, Error, Hold, RecordId, Store, StoreFuture,
    lease::{DEFAULT_LEASE, LeaseHold, Leases},
};

/// Any number that no other user of advisory locks picks.
const SCHEMA_LOCK: i64 = 0x6964_656d_706f_7465;

/// Keeps records in the table `idempotency_records`, through the app's own pool.
///
/// With [`Tx`](crate::postgres::Tx), a handler's writes and its record commit together. Beside the
/// pool, the store opens up to four connections to renew leases and delete expired rows.
///
/// ```no_run
/// use actix_web_idempotency::{Idempotency, store::PostgresStore};
///
/// # async fn start(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// let store = PostgresStore::new(pool.clone()).await?;
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore(Arc<Leases<Postgres>>);

impl PostgresStore {
    /// The SQL that creates the table, for apps that run their own migrations.
    pub const SCHEMA: &str = include_str!("schema.sql");

    /// Creates the table if it is missing. Many processes may do so at once.
    pub async fn new(pool: PgPool) -> Result<Self, Error> {
        create_table(&pool).await.map_err(Error::unavailable)?;
        Ok(Self(Leases::new(Arc::new(Postgres::new(pool)), DEFAULT_LEASE)))
    }

    /// Sets how long a dead process's keys stay busy. The default is 15 s.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(self, length: Duration) -> Self {
        Self(Leases::new(Arc::clone(&self.0.server), length))
    }

    pub(crate) fn pool(&self) -> &PgPool {
        &self.0.server.pool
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
            let probe = sqlx::query("SELECT").execute(&mut *transaction);
            probe.await.map_err(Error::unavailable)?;
            return transaction.commit().await.map_err(Error::unavailable);
        };
        let hold: &mut LeaseHold<Postgres> =
            (hold as &mut dyn Any).downcast_mut().ok_or(Error::ClaimLost)?;
        let completion = commands::completion(&hold.lease, record, hold.record_ttl(ttl)?);
        let done = completion.execute(&mut *transaction).await;
        if done.map_err(Error::unavailable)?.rows_affected() == 0 {
            return Err(Error::ClaimLost);
        }
        transaction.commit().await.map_err(Error::unavailable)?;
        hold.ended();
        Ok(())
    }
}

async fn create_table(pool: &PgPool) -> sqlx::Result<()> {
    // Asked first, because even `IF NOT EXISTS` needs the right to create.
    let exists = sqlx::query_scalar("SELECT to_regclass('idempotency_records') IS NOT NULL");
    if exists.fetch_one(pool).await? {
        return Ok(());
    }
    let mut transaction = pool.begin().await?;
    let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(SCHEMA_LOCK);
    lock.execute(&mut *transaction).await?;
    sqlx::Executor::execute(&mut *transaction, PostgresStore::SCHEMA).await?;
    transaction.commit().await
}

impl Store for PostgresStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(self.0.claim(id, trace, ttl))
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(self.0.server.remove(id))
    }

    fn describe(&self) -> String {
        let options = self.pool().connect_options();
        let (host, port) = (options.get_host(), options.get_port());
        let database = options.get_database().unwrap_or(options.get_username());
        format!("the Postgres store at {host}:{port}, database {database}")
    }

    fn open(&self) -> Result<(), Error> {
        self.0.open()
    }

    fn transactions(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
