//! The lease protocol in SQL. `schema.sql` describes the rows.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use sqlx::{
    Connection, PgConnection, PgPool, pool::PoolConnection, postgres::PgArguments, query::Query,
};
use tokio::time::timeout;

use crate::store::{
    Error, RecordId,
    batch::{Batch, Batches},
    lease::{Ending, Lease, ROUND_TRIP_LIMIT, Reply, Server},
};

const SWEEP_BATCH: i64 = 1000;
const GIVE_UP_CONNECTION: Duration = Duration::from_secs(60);

/// `now()` would be the start of the handler's transaction. The timeout frees the row's lock if
/// the holder freezes or is cut off before its commit.
const COMPLETE: &str = "
    UPDATE idempotency_records
    SET data = $3, lease_until = NULL, earlier_expiry = NULL,
        expires_at = clock_timestamp() + $4 * interval '1 ms'
    WHERE id = $1 AND owner = $2
    RETURNING set_config('idle_in_transaction_session_timeout', $5::text, true)";

const RELEASE: &str = "
    WITH restored AS (
        UPDATE idempotency_records
        SET owner = NULL, lease_until = '-infinity', expires_at = earlier_expiry, earlier_expiry = NULL
        WHERE id = $1 AND owner = $2 AND earlier_expiry IS NOT NULL RETURNING id
    ), deleted AS (
        DELETE FROM idempotency_records
        WHERE id = $1 AND owner = $2 AND earlier_expiry IS NULL AND lease_until IS NOT NULL
        RETURNING id
    )
    SELECT id FROM restored UNION ALL SELECT id FROM deleted";

const ABANDON: &str = "
    UPDATE idempotency_records
    SET owner = NULL, lease_until = '-infinity', earlier_expiry = NULL,
        expires_at = now() + (expires_at - lease_until)
    WHERE id = $1 AND owner = $2 AND lease_until IS NOT NULL";

/// A locked row is being completed. Waiting for it would hold up every other lease.
const RENEW: &str = "
    UPDATE idempotency_records
    SET lease_until = now() + $3 * interval '1 ms',
        expires_at = now() + $3 * interval '1 ms' + (expires_at - lease_until)
    WHERE id = ANY (ARRAY(
        SELECT id FROM idempotency_records JOIN unnest($1, $2) AS held (id, owner) USING (id, owner)
        WHERE lease_until IS NOT NULL FOR UPDATE OF idempotency_records SKIP LOCKED
    ))";

const SWEEP: &str = "
    DELETE FROM idempotency_records WHERE id = ANY (ARRAY(
        SELECT id FROM idempotency_records WHERE expires_at <= now()
        ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED
    ))";

const REMOVE: &str = "
    DELETE FROM idempotency_records WHERE id = $1 AND (lease_until IS NULL OR lease_until <= now())";

type Statement<'a> = Query<'a, sqlx::Postgres, PgArguments>;

pub(super) struct Postgres {
    pub(super) pool: PgPool,
    /// For the keeper: the app's pool, whose credentials may be rotated.
    follows: Option<PgPool>,
    claims: Batches<(Lease, Vec<u8>), Reply>,
}

impl Postgres {
    pub(super) fn new(pool: PgPool) -> Self {
        Self { pool, follows: None, claims: Batches::new() }
    }

    pub(super) async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        Ok(self.execute(sqlx::query(REMOVE).bind(id.as_bytes())).await? > 0)
    }

    async fn execute(&self, statement: Statement<'static>) -> Result<u64, Error> {
        if let Some(app) = &self.follows {
            self.pool.set_connect_options((*app.connect_options()).clone());
        }
        let done = call(self.pool.acquire().await, |c| Box::pin(statement.execute(c)));
        Ok(done.await?.rows_affected())
    }
}

/// Uses a connection for one statement.
async fn call<T>(
    connection: sqlx::Result<PoolConnection<sqlx::Postgres>>,
    run: impl FnOnce(&mut PgConnection) -> BoxFuture<'_, sqlx::Result<T>>,
) -> Result<T, Error> {
    let mut connection = connection.map_err(Error::unavailable)?;
    let Ok(result) = timeout(ROUND_TRIP_LIMIT, run(&mut connection)).await else {
        // Closing would not end a backend that waits for a lock, so it keeps its place in the
        // pool, until it is more likely that the server is gone.
        tokio::spawn(async move {
            if timeout(GIVE_UP_CONNECTION, connection.ping()).await.is_err() {
                drop(connection.detach());
            }
        });
        return Err(Error::TimedOut);
    };
    result.map_err(Error::unavailable)
}

/// The batch stays open while it waits for a connection.
async fn claim_all(pool: PgPool, batch: Batch<(Lease, Vec<u8>), Reply>) {
    let connection = pool.acquire().await;
    let (claims, callers) = batch.close();
    let (leases, traces): (Vec<_>, Vec<_>) = claims.into_iter().unzip();
    let statement =
        sqlx::query_as::<_, ([u8; 16], bool, Option<Vec<u8>>)>(include_str!("claim.sql"))
            .bind(column(&leases, |lease| *lease.id.as_bytes()))
            .bind(column(&leases, |lease| lease.owner))
            .bind(column(&leases, |lease| lease.length_ms as i64))
            .bind(column(&leases, |lease| lease.ttl_ms as i64))
            .bind(traces);
    let rows = call(connection, |c| Box::pin(statement.fetch_all(c))).await;
    callers.answer(rows.map(|rows| {
        let mut replies = HashMap::with_capacity(rows.len());
        for (owner, has_won, data) in rows {
            let data = data.map(Bytes::from);
            let reply =
                if has_won { Reply::Won(data) } else { Reply::Recorded(data.unwrap_or_default()) };
            replies.insert(owner, reply);
        }
        column(&leases, |lease| replies.remove(&lease.owner).unwrap_or(Reply::Busy))
    }));
}

fn column<T>(leases: &[Lease], field: impl FnMut(&Lease) -> T) -> Vec<T> {
    leases.iter().map(field).collect()
}

fn for_owner(sql: &'static str, lease: &Lease) -> Statement<'static> {
    sqlx::query(sql).bind(lease.id.as_bytes()).bind(lease.owner)
}

/// Changes one row if the owner still has the claim, else none.
pub(super) fn completion(lease: &Lease, record: &[u8], ttl_ms: u64) -> Statement<'static> {
    let idle_ms = i32::try_from(lease.length_ms).unwrap_or(i32::MAX);
    for_owner(COMPLETE, lease).bind(record).bind(ttl_ms as i64).bind(idle_ms)
}

impl Server for Postgres {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<Reply, Error> {
        let send = |batch| claim_all(self.pool.clone(), batch);
        self.claims.run((*lease, trace.to_vec()), false, send).await
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl_ms: u64) -> Result<bool, Error> {
        Ok(self.execute(completion(lease, record, ttl_ms)).await? > 0)
    }

    async fn end(&self, lease: &Lease, ending: Ending) -> Result<bool, Error> {
        let sql = match ending {
            Ending::Release => RELEASE,
            Ending::Abandon => ABANDON,
        };
        Ok(self.execute(for_owner(sql, lease)).await? > 0)
    }

    async fn renew(&self, leases: &[Lease]) -> Result<(), Error> {
        let (ids, owners) = (column(leases, |l| *l.id.as_bytes()), column(leases, |l| l.owner));
        let length_ms = leases.first().map_or(0, |lease| lease.length_ms as i64);
        let renewal = sqlx::query(RENEW).bind(ids).bind(owners).bind(length_ms);
        self.execute(renewal).await.map(drop)
    }

    async fn sweep(&self) -> Result<bool, Error> {
        Ok(self.execute(sqlx::query(SWEEP).bind(SWEEP_BATCH)).await? == SWEEP_BATCH as u64)
    }

    fn for_keeper(&self) -> Self {
        // The app's options carry its `after_connect`, which may set the search path. There are
        // enough connections that endings and the sweep leave one for renewals.
        let options = (self.pool.options().clone())
            .min_connections(0)
            .max_connections(4)
            .acquire_timeout(ROUND_TRIP_LIMIT);
        let pool = options.connect_lazy_with((*self.pool.connect_options()).clone());
        Self { follows: Some(self.pool.clone()), ..Self::new(pool) }
    }
}
