//! The lease commands on any SQL database. They run on the store's own thread and connections, so
//! that no handler can starve them, and those of all workers share a round trip and a commit.

use std::{any::Any, io, sync::Arc, thread, time::Duration};

use bytes::Bytes;
use sqlx::Pool;
use tokio::task::JoinSet;

use super::{
    commands::{Change, Insert, Query},
    driver::{Driver, Output, Row, RowState},
    lane::{Connections, Lane, Manner},
    statements::{SWEEP_BATCH, Statements},
};
use crate::store::{
    contract::{ReceiptWriter, StoreFuture, Stored},
    error::Error,
    id::RecordId,
    lease::server::{Lease, LeaseServer, LeaseStatus, Receipts},
    transfer::LARGE,
};

pub(super) struct Sql {
    pub(super) statements: Arc<Statements>,
    /// The app's pool, where `Tx` can use it.
    pub(super) transactions: Option<Box<dyn Any + Send + Sync>>,
    description: String,
    reads: Lane<Change>,
    receipts: Lane<Change>,
    inserts: Lane<Insert>,
    changes: Lane<Change>,
    large: Lane<Query>,
    upkeep: Lane<Query>,
}

impl Sql {
    pub(super) fn start<D: Driver>(
        app: &Pool<D>,
        statements: Statements,
        description: String,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (inside, mut tasks, statements) =
            (runtime.enter(), JoinSet::new(), Arc::new(statements));
        // The app's options carry its `after_connect`.
        let [shared, for_upkeep] = [8, 2].map(|count| {
            let options = app.options().clone().min_connections(0).max_connections(count);
            let own = options
                .acquire_timeout(statements.dialect.time_limit)
                .connect_lazy_with((*app.connect_options()).clone());
            Arc::new(Connections { own, app: app.clone(), statements: Arc::clone(&statements) })
        });
        let [at_once, gathering, side_by_side] = [(1, false), (1, true), (2, false)]
            .map(|(workers, gathers)| Manner { workers, gathers });
        let server = Self {
            statements,
            transactions: None,
            description,
            reads: Lane::start(&shared, at_once, &mut tasks),
            receipts: Lane::start(&shared, gathering, &mut tasks),
            inserts: Lane::start(&shared, gathering, &mut tasks),
            changes: Lane::start(&shared, gathering, &mut tasks),
            large: Lane::start(&shared, side_by_side, &mut tasks),
            upkeep: Lane::start(&for_upkeep, side_by_side, &mut tasks),
        };
        drop(inside);
        thread::Builder::new()
            .name("idempotency-sql".to_owned())
            .spawn(move || runtime.block_on(tasks.join_all()))?;
        Ok(server)
    }

    async fn read(&self, id: RecordId, wants_data: bool) -> Result<Option<Row>, Error> {
        self.reads.run(Change { id, sql: None, wants_data }).await
    }

    async fn read_whole(&self, id: RecordId, size: usize) -> Result<Option<Row>, Error> {
        let parameter = Some(Bytes::copy_from_slice(id.as_bytes()));
        Ok(self
            .large
            .run(Query { sql: self.statements.fetch(), parameter, size })
            .await?
            .rows
            .pop())
    }

    async fn insert(&self, lease: &Lease, trace: &[u8]) -> Result<Option<Row>, Error> {
        let insert = || self.inserts.run(Insert(*lease, Bytes::copy_from_slice(trace)));
        match insert().await? {
            // A statement cannot see a row that it had to wait for, which may be this owner's.
            None => insert().await,
            row => Ok(row),
        }
    }

    async fn change(&self, id: RecordId, sql: String) -> Result<Option<Row>, Error> {
        self.changes.run(Change { id, sql: Some(sql), wants_data: false }).await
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
        self.read(id, false).await
    }

    async fn upkeep(&self, sql: String) -> Result<Output, Error> {
        self.upkeep.run(Query { sql, parameter: None, size: 0 }).await
    }

    async fn ids(&self, select: String) -> Result<Vec<RecordId>, Error> {
        Ok(self.upkeep(select).await?.rows.iter().map(|row| row.id).collect())
    }
}

impl LeaseServer for Sql {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<LeaseStatus, Error> {
        let (id, mut row) = (lease.id, None);
        // Only a new key may wait for the writer.
        if self.statements.dialect.has_one_writer {
            row = self.read(id, true).await?;
        }
        if row.is_none() {
            row = self.insert(lease, trace).await?;
        }
        if row.as_ref().is_some_and(|row| matches!(row.state, RowState::Expired | RowState::Lapsed))
        {
            if row.as_ref().is_some_and(|row| row.state == RowState::Lapsed)
                && self.ids(self.statements.unlocked(&[*lease])).await?.is_empty()
            {
                return Ok(LeaseStatus::Busy);
            }
            let sql = Some(self.statements.take_over(lease, trace));
            row = self.changes.run(Change { id, sql, wants_data: true }).await?;
            if row.is_none() {
                row = self.insert(lease, trace).await?;
            }
        }
        if let Some(row) = row.as_mut().filter(|row| {
            row.data.is_none() && row.state != RowState::Recorded && row.is_owned_by(lease)
        }) {
            row.data = Some(
                self.read_whole(id, row.size)
                    .await?
                    .and_then(|row| row.data)
                    .ok_or(Error::ClaimLost)?,
            );
        }
        // Otherwise another holder has come and gone in between, and the caller asks again.
        Ok(row.map_or(LeaseStatus::Busy, |row| row.status_for(lease)))
    }

    async fn quick_record(&self, id: RecordId) -> Result<Option<Bytes>, Error> {
        match self.statements.dialect.has_one_writer {
            // `claim` begins with this read.
            true => Ok(None),
            false => Ok(self.read(id, true).await?.and_then(Row::into_record)),
        }
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl: Duration) -> Result<bool, Error> {
        let row = self
            .write(lease.id, record, |record| self.statements.complete(lease, record, ttl))
            .await?;
        Ok(row.is_some_and(|row| row.is_record_of(lease)))
    }

    async fn fetch(&self, id: RecordId, size: usize) -> Result<Option<Bytes>, Error> {
        Ok(self.read_whole(id, size).await?.and_then(Row::into_record))
    }

    async fn checkpoint(&self, lease: &Lease, trace: &Bytes) -> Result<bool, Error> {
        let row = self
            .write(lease.id, trace, |sql| self.statements.checkpoint(lease, sql, trace.len()))
            .await?;
        Ok(row.is_some_and(|row| {
            row.is_owned_by(lease) && matches!(row.state, RowState::Held | RowState::Lapsed)
        }))
    }

    async fn peek(&self, id: RecordId) -> Result<Option<Stored>, Error> {
        let row = match self.read(id, true).await? {
            Some(Row { data: None, size, .. }) => self.read_whole(id, size).await?,
            row => row,
        };
        Ok(row.and_then(|Row { state, data, .. }| match state {
            RowState::Expired => None,
            RowState::Held => data.map(Stored::Held),
            RowState::Lapsed => data.map(Stored::Interrupted),
            RowState::Recorded => data.map(Stored::Recorded),
        }))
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

    fn time_limit(&self) -> Duration {
        self.statements.dialect.time_limit
    }

    fn receipts(&self) -> Option<&dyn Receipts> {
        Some(self)
    }

    fn transactions(&self) -> Option<&dyn Any> {
        Some(&**self.transactions.as_ref()?)
    }
}

impl Receipts for Sql {
    fn writer(&self, lease: Lease, ttl: Duration) -> ReceiptWriter {
        let statements = Arc::clone(&self.statements);
        Box::new(move |record| {
            (statements.dialect.receipt)(&statements, &lease, &statements.bytes(record), ttl)
        })
    }

    fn has_committed<'a>(&'a self, lease: &'a Lease) -> StoreFuture<'a, bool> {
        let read = self.receipts.run(Change { id: lease.id, sql: None, wants_data: false });
        Box::pin(async { Ok(read.await?.is_some_and(|row| row.is_record_of(lease))) })
    }
}
