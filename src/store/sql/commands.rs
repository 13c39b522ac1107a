//! The kinds of command, and how a batch of each becomes one round trip.

use bytes::Bytes;

use super::{
    driver::{Driver, Output, Row},
    lane::Command,
    statements::Statements,
};
use crate::store::{id::RecordId, lease::server::Lease};

/// Claims an id that has no row, with this trace. Gives the row, whoever's it is.
pub(super) struct Insert(pub(super) Lease, pub(super) Bytes);

/// Gives the row as the statement leaves it, or as it is.
pub(super) struct Change {
    pub(super) id: RecordId,
    pub(super) sql: Option<String>,
    pub(super) wants_data: bool,
}

/// One statement on its own.
pub(super) struct Query {
    pub(super) sql: String,
    pub(super) parameter: Option<Bytes>,
    pub(super) size: usize,
}

impl Command for Insert {
    type Reply = Option<Row>;

    async fn send<D: Driver>(
        connection: &mut D::Connection,
        statements: &Statements,
        batch: Vec<Self>,
        follows_failure: bool,
    ) -> sqlx::Result<Vec<Option<Row>>> {
        let ids: Vec<_> = batch.iter().map(|claim| claim.0.id).collect();
        let mut claims: Vec<_> =
            batch.into_iter().map(|Self(lease, trace)| (lease, trace)).collect();
        // One order of locks, so that batches cannot deadlock.
        claims.sort_by_key(|(lease, _)| lease.id);
        Ok(rows_of(&ids, D::claim(connection, statements, &claims, follows_failure).await?))
    }
}

impl Command for Change {
    type Reply = Option<Row>;

    async fn send<D: Driver>(
        connection: &mut D::Connection,
        statements: &Statements,
        mut batch: Vec<Self>,
        _: bool,
    ) -> sqlx::Result<Vec<Option<Row>>> {
        let ids: Vec<_> = batch.iter().map(|change| change.id).collect();
        batch.sort_by_key(|change| change.id);
        let writes: Vec<_> = batch.iter().filter_map(|change| change.sql.as_deref()).collect();
        let has_data = batch.iter().any(|change| change.wants_data);
        let output = match writes.is_empty() {
            true => D::read(connection, statements, &ids, has_data).await?,
            false => D::query(connection, statements.change(&writes, &ids, has_data), None).await?,
        };
        Ok(rows_of(&ids, output))
    }
}

impl Command for Query {
    type Reply = Output;
    const LONGEST_BATCH: usize = 1;

    async fn send<D: Driver>(
        connection: &mut D::Connection,
        _: &Statements,
        batch: Vec<Self>,
        _: bool,
    ) -> sqlx::Result<Vec<Output>> {
        let mut outputs = Vec::new();
        for Self { sql, parameter, .. } in batch {
            outputs.push(D::query(connection, sql, parameter).await?);
        }
        Ok(outputs)
    }

    fn size(&self) -> usize {
        self.size
    }
}

fn rows_of(ids: &[RecordId], Output { mut rows, .. }: Output) -> Vec<Option<Row>> {
    rows.sort_unstable_by_key(|row| row.id);
    ids.iter()
        .map(|id| Some(rows[rows.binary_search_by_key(id, |row| row.id).ok()?].clone()))
        .collect()
}
