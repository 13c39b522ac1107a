//! The lease commands on any SQL database. They run on the store's own thread and connections, so
//! that no handler can starve them, and those of all workers share a round trip and a commit.

use std::{any::Any, io, sync::Arc, thread, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use sqlx::Pool;

use super::{
    driver::{Driver, Output, Row, RowState},
    lane::{Connections, Lane, Plan},
    statements::{SWEEP_BATCH, Statements},
};
use crate::store::{
    error::Error,
    id::RecordId,
    lease::server::{Lease, LeaseServer, LeaseStatus, ROUND_TRIP_LIMIT},
    transfer::{LARGE, time_for},
};

const BATCH: usize = 128;

pub(crate) struct Sql {
    pub(super) statements: Arc<Statements>,
    /// The app's pool, for `Tx`.
    pub(super) app_pool: Box<dyn Any + Send + Sync>,
    description: String,
    claims: Lane<(Lease, Bytes), LeaseStatus>,
    changes: Lane<Change, Option<Row>>,
    large: Lane<Query, Output>,
    upkeep: Lane<Query, Output>,
}

/// Without a statement it only reads the row, with its data.
struct Change {
    id: RecordId,
    sql: Option<String>,
}

struct Query {
    sql: String,
    parameter: Option<Bytes>,
    /// Of the record that it moves.
    size: usize,
}

impl Sql {
    /// `writers` is how many transactions the database commits side by side.
    pub(super) fn start<D: Driver>(
        app: Pool<D>,
        statements: Statements,
        writers: usize,
        description: String,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let statements = Arc::new(statements);
        // The app's options carry its `after_connect`. Some room is for sessions that hang.
        let connections = |count| {
            let _inside = runtime.enter();
            let options = app
                .options()
                .clone()
                .min_connections(0)
                .max_connections(count)
                .acquire_timeout(ROUND_TRIP_LIMIT);
            Arc::new(Connections {
                own: options.connect_lazy_with((*app.connect_options()).clone()),
                app: app.clone(),
            })
        };
        let (shared, for_upkeep) = (connections(8), connections(2));

        let (for_claims, for_changes) = (Arc::clone(&statements), Arc::clone(&statements));
        let (claims, claim_work) = Lane::new(
            Arc::clone(&shared),
            plan::<D, _, _, _>(
                writers,
                BATCH,
                |_| Duration::ZERO,
                move |connection, claims: Vec<_>| {
                    let statements = Arc::clone(&for_claims);
                    Box::pin(async move { D::claim(connection, &statements, &claims).await })
                },
            ),
        );
        let (changes, change_work) = Lane::new(
            Arc::clone(&shared),
            plan::<D, _, _, _>(
                writers,
                BATCH,
                |_| Duration::ZERO,
                move |connection, changes| {
                    Box::pin(change::<D>(connection, Arc::clone(&for_changes), changes))
                },
            ),
        );
        let queries = |connections| {
            Lane::new(
                connections,
                plan::<D, _, _, _>(
                    2,
                    1,
                    |query: &Query| time_for(query.size),
                    |connection, queries| Box::pin(query::<D>(connection, queries)),
                ),
            )
        };
        let ((large, large_work), (upkeep, upkeep_work)) = (queries(shared), queries(for_upkeep));

        let work = async {
            join_all([claim_work, change_work, large_work, upkeep_work].map(tokio::spawn)).await
        };
        thread::Builder::new()
            .name("idempotency-sql".to_owned())
            .spawn(move || drop(runtime.block_on(work)))?;
        Ok(Self {
            statements,
            app_pool: Box::new(app),
            description,
            claims,
            changes,
            large,
            upkeep,
        })
    }

    async fn change(&self, id: RecordId, sql: String) -> Result<Option<Row>, Error> {
        self.changes.run(Change { id, sql: Some(sql) }).await
    }

    /// Writes `bytes` through the statement that is made for their expression.
    async fn write(
        &self,
        id: RecordId,
        bytes: &Bytes,
        statement: impl Fn(&str) -> String,
    ) -> Result<Option<Row>, Error> {
        if bytes.len() <= LARGE {
            return self.change(id, statement(&self.statements.bytes(bytes))).await;
        }
        let sql = statement(self.statements.dialect.first_parameter);
        self.large.run(Query { sql, parameter: Some(bytes.clone()), size: bytes.len() }).await?;
        self.changes.run(Change { id, sql: None }).await
    }

    async fn upkeep(&self, sql: String) -> Result<Output, Error> {
        self.upkeep.run(Query { sql, parameter: None, size: 0 }).await
    }

    async fn ids(&self, select: String) -> Result<Vec<RecordId>, Error> {
        Ok(self.upkeep(select).await?.rows.iter().map(|row| row.id).collect())
    }
}

/// Only tells the compiler the closure's type.
fn plan<D: Driver, C, R, F>(
    workers: usize,
    longest_batch: usize,
    time_for: fn(&C) -> Duration,
    send: F,
) -> Plan<C, F>
where
    F: for<'a> Fn(
        &'a mut D::Connection,
        Vec<C>,
    ) -> futures_util::future::BoxFuture<'a, sqlx::Result<Vec<R>>>,
{
    Plan { workers, longest_batch, time_for, send }
}

async fn change<D: Driver>(
    connection: &mut D::Connection,
    statements: Arc<Statements>,
    changes: Vec<Change>,
) -> sqlx::Result<Vec<Option<Row>>> {
    // One order of locks, so that batches cannot deadlock.
    let mut sorted: Vec<_> = changes.iter().collect();
    sorted.sort_by_key(|change| change.id);
    let writes: Vec<_> = sorted.iter().filter_map(|change| change.sql.as_deref()).collect();
    let sql = statements.batch(
        &writes,
        sorted.iter().map(|change| &change.id),
        writes.len() < changes.len(),
    );
    let rows = D::query(connection, sql, None).await?.rows;
    Ok(changes.iter().map(|change| rows.iter().find(|row| row.id == change.id).cloned()).collect())
}

async fn query<D: Driver>(
    connection: &mut D::Connection,
    queries: Vec<Query>,
) -> sqlx::Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for Query { sql, parameter, .. } in queries {
        outputs.push(D::query(connection, sql, parameter).await?);
    }
    Ok(outputs)
}

impl LeaseServer for Sql {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<LeaseStatus, Error> {
        self.claims.run((*lease, Bytes::copy_from_slice(trace))).await
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl: Duration) -> Result<bool, Error> {
        let (claim, expiry) = (self.statements.held_by(lease), self.statements.after(ttl));
        let row = self
            .write(lease.id, record, |record| self.statements.complete(&claim, record, &expiry))
            .await?;
        // A very short TTL may have ended already.
        Ok(row.is_some_and(|row| {
            row.is_owned_by(lease) && matches!(row.state, RowState::Recorded | RowState::Expired)
        }))
    }

    async fn fetch(&self, id: RecordId, size: usize) -> Result<Option<Bytes>, Error> {
        let mut rows = self
            .large
            .run(Query {
                sql: self.statements.fetch(),
                parameter: Some(Bytes::copy_from_slice(id.as_bytes())),
                size,
            })
            .await?
            .rows;
        Ok(rows.pop_if(|row| row.state == RowState::Recorded).and_then(|row| row.data))
    }

    async fn release(&self, lease: &Lease) -> Result<(), Error> {
        self.change(lease.id, self.statements.release(lease)).await.map(drop)
    }

    async fn abandon(&self, lease: &Lease) -> Result<(), Error> {
        self.change(lease.id, self.statements.abandon(lease)).await.map(drop)
    }

    async fn renew(&self, leases: &[Lease]) -> Result<(), Error> {
        let ids = self.ids(self.statements.unlocked(leases)).await?;
        if !ids.is_empty() {
            self.upkeep(self.statements.renew(&ids, leases)).await?;
        }
        Ok(())
    }

    async fn sweep(&self) -> Result<bool, Error> {
        let ids = self.ids(self.statements.expired()).await?;
        if !ids.is_empty() {
            self.upkeep(self.statements.delete_expired(&ids)).await?;
        }
        Ok(ids.len() == SWEEP_BATCH)
    }

    async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        Ok(self.upkeep(self.statements.remove(&id)).await?.changed > 0)
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn transactions(&self) -> Option<&dyn Any> {
        Some(self)
    }
}
