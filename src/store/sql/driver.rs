//! What the store needs of a database's driver.

use bytes::Bytes;
use sqlx::Database;

use super::statements::Statements;
use crate::store::{
    id::RecordId,
    lease::server::{Lease, LeaseStatus},
};

pub(super) type Claims = [(Lease, Bytes)];

pub(super) trait Driver: Database {
    /// Runs one statement with `bytes` as its parameter, or any number without one.
    fn query(
        connection: &mut Self::Connection,
        sql: String,
        bytes: Option<Bytes>,
    ) -> impl Future<Output = sqlx::Result<Output>> + Send;

    /// Returns a status for each claim.
    fn claim(
        connection: &mut Self::Connection,
        statements: &Statements,
        claims: &Claims,
    ) -> impl Future<Output = sqlx::Result<Vec<LeaseStatus>>> + Send;
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) rows: Vec<Row>,
    pub(super) changed: u64,
}

#[derive(Clone)]
pub(super) struct Row {
    pub(super) id: RecordId,
    pub(super) owner: Option<Vec<u8>>,
    pub(super) state: RowState,
    pub(super) follows_interruption: bool,
    pub(super) size: usize,
    pub(super) data: Option<Bytes>,
}

/// Numbered as `Statements::select` does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowState {
    Expired,
    Recorded,
    Held,
    Lapsed,
}

pub(super) type Columns = (Vec<u8>, Option<Vec<u8>>, i32, i32, i32, Option<Vec<u8>>);

impl Row {
    pub(super) fn new((id, owner, state, follows, size, data): Columns) -> sqlx::Result<Self> {
        let id =
            <[u8; 32]>::try_from(&id[..]).map_err(|error| sqlx::Error::Decode(error.into()))?;
        let state = match state {
            0 => RowState::Expired,
            1 => RowState::Recorded,
            2 => RowState::Held,
            _ => RowState::Lapsed,
        };
        Ok(Self {
            id: id.into(),
            owner,
            state,
            follows_interruption: follows == 1,
            size: size as usize,
            data: data.map(Bytes::from),
        })
    }

    pub(super) fn is_owned_by(&self, lease: &Lease) -> bool {
        self.owner.as_deref() == Some(&lease.owner[..])
    }
}

pub(super) fn recorded(size: usize, data: Option<Bytes>) -> LeaseStatus {
    data.map_or(LeaseStatus::Large(size), LeaseStatus::Recorded)
}

/// `Driver::query`. As a generic function it would need a dozen bounds.
macro_rules! query_method {
    () => {
        async fn query(
            connection: &mut Self::Connection,
            sql: String,
            bytes: Option<bytes::Bytes>,
        ) -> sqlx::Result<super::driver::Output> {
            use futures_util::TryStreamExt;
            use sqlx::{AssertSqlSafe, Either, Executor, Row};

            let mut results = match bytes {
                Some(bytes) => connection
                    .fetch_many(sqlx::query(AssertSqlSafe(sql)).bind(&bytes[..]).persistent(false)),
                None => connection.fetch_many(sqlx::raw_sql(AssertSqlSafe(sql))),
            };
            let mut output = super::driver::Output::default();
            while let Some(result) = results.try_next().await? {
                match result {
                    Either::Left(done) => output.changed += done.rows_affected(),
                    Either::Right(row) => output.rows.push(super::driver::Row::new((
                        row.try_get_unchecked(0)?,
                        row.try_get_unchecked(1)?,
                        row.try_get_unchecked(2)?,
                        row.try_get_unchecked(3)?,
                        row.try_get_unchecked(4)?,
                        row.try_get_unchecked(5)?,
                    ))?),
                }
            }
            Ok(output)
        }
    };
}
pub(super) use query_method;
