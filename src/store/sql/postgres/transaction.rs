//! The end of a transaction that the middleware owns.

use std::{any::Any, time::Duration};

use sqlx::{AssertSqlSafe, Connection, PgPool, PgTransaction};

use super::dialect::{Upsert, idle_limit};
use crate::store::{
    contract::{Hold, Store},
    error::Error,
    expiry::millis,
    lease::hold::LeaseHold,
    sql::server::Sql,
};

/// The handler may have run a receipt in this very transaction, so the claim need not be open.
const COMPLETION: Upsert = Upsert {
    id: "$1",
    owner: "$2",
    record: "$3",
    ttl: "$4 * interval '1 ms'",
    idle_limit: "$5",
    is_open: "true",
};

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
    let sql = COMPLETION.statement(&hold.server().statements);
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
