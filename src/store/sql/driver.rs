//! What the store needs of a database's driver.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use sqlx::{Connection, Database, Pool, pool::PoolOptions};
use tokio::time::timeout;

use super::statements::Statements;
use crate::store::{
    error::Error,
    id::RecordId,
    lease::server::{Lease, LeaseStatus},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);

pub(super) trait Driver: Database {
    /// Runs one statement with `bytes` as its parameter, or any number without one.
    fn query(
        connection: &mut Self::Connection,
        sql: String,
        bytes: Option<Bytes>,
    ) -> impl Future<Output = sqlx::Result<Output>> + Send;

    /// Makes the rows that are missing, with these traces. Gives the rows, whoever's they are.
    fn claim(
        connection: &mut Self::Connection,
        statements: &Statements,
        claims: &[(Lease, Bytes)],
        _follows_failure: bool,
    ) -> impl Future<Output = sqlx::Result<Output>> + Send {
        Self::query(connection, statements.claim(claims), None)
    }

    fn read(
        connection: &mut Self::Connection,
        statements: &Statements,
        ids: &[RecordId],
        has_data: bool,
    ) -> impl Future<Output = sqlx::Result<Output>> + Send {
        Self::query(connection, statements.read(ids, has_data), None)
    }

    fn forget_plans(_: &mut Self::Connection) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }
}

/// Tries one connection first, since a pool would go on trying and then hide the cause. The error
/// leaves the URL out, which may hold a password.
pub(super) async fn connect<D: Driver>(
    pool: PoolOptions<D>,
    options: sqlx::Result<<D::Connection as Connection>::Options>,
    name: &str,
) -> Result<Pool<D>, Error> {
    let failed =
        |error: &dyn Display| Error::unavailable(format!("cannot connect to {name}: {error}"));
    let options = options.map_err(|error| failed(&error))?;
    let first = timeout(CONNECT_LIMIT, D::Connection::connect_with(&options))
        .await
        .map_err(|error| failed(&error))?;
    let _ = first.map_err(|error| failed(&error))?.close().await;
    Ok(pool.connect_lazy_with(options))
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) rows: Vec<Row>,
    pub(super) changed: u64,
}

#[derive(Clone)]
pub(super) struct Row {
    pub(super) id: RecordId,
    owner: Option<Vec<u8>>,
    pub(super) state: RowState,
    follows_interruption: bool,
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

    pub(super) fn is_record_of(&self, lease: &Lease) -> bool {
        // A very short TTL may have ended already.
        self.is_owned_by(lease) && matches!(self.state, RowState::Recorded | RowState::Expired)
    }

    /// Its record, if that is live and was read.
    pub(super) fn into_record(self) -> Option<Bytes> {
        self.data.filter(|_| self.state == RowState::Recorded)
    }

    pub(super) fn status_for(self, lease: &Lease) -> LeaseStatus {
        match self.state {
            RowState::Recorded => {
                self.data.map_or(LeaseStatus::Large(self.size), LeaseStatus::Recorded)
            }
            _ if !self.is_owned_by(lease) => LeaseStatus::Busy,
            _ if self.follows_interruption => {
                LeaseStatus::Interrupted(self.data.unwrap_or_default())
            }
            _ => LeaseStatus::Won,
        }
    }
}

/// Runs a query to its end, and makes an `Output` of it. As a generic function it would need a dozen
/// bounds.
macro_rules! output_of {
    ($connection:expr, $query:expr) => {
        async {
            use futures_util::TryStreamExt;
            use sqlx::{Either, Executor, Row};

            let mut results = $connection.fetch_many($query);
            let mut output = $crate::store::sql::driver::Output::default();
            while let Some(result) = results.try_next().await? {
                match result {
                    Either::Left(done) => output.changed += done.rows_affected(),
                    Either::Right(row) => {
                        output.rows.push($crate::store::sql::driver::Row::new((
                            row.try_get_unchecked(0)?,
                            row.try_get_unchecked(1)?,
                            row.try_get_unchecked(2)?,
                            row.try_get_unchecked(3)?,
                            row.try_get_unchecked(4)?,
                            row.try_get_unchecked(5)?,
                        ))?)
                    }
                }
            }
            sqlx::Result::Ok(output)
        }
    };
    ($connection:expr, $sql:expr, $bytes:expr) => {
        async {
            use $crate::store::sql::driver::output_of;

            let sql = sqlx::AssertSqlSafe($sql);
            match $bytes {
                Some(bytes) => output_of!($connection, sqlx::query(sql).bind(&bytes[..])).await,
                None => output_of!($connection, sqlx::raw_sql(sql)).await,
            }
        }
    };
}
pub(super) use output_of;
