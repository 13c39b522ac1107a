//! What Postgres says differently, and the statements that it prepares.

use bytes::Bytes;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Postgres};

use crate::store::{
    expiry::millis,
    id::RecordId,
    lease::server::{Lease, ROUND_TRIP_LIMIT},
    sql::{
        driver::{Driver, Output, output_of},
        statements::{ASKED, Dialect, LOST, Statements, small_data},
    },
};

/// Less than the round trip's limit, so that the session stops waiting when the store does.
macro_rules! lock_timeout {
    () => {
        "'1500ms'"
    };
}

const HOUR: u64 = 3_600_000;

pub(super) const DIALECT: Dialect = Dialect {
    now: "statement_timestamp()",
    long_ago: "'-infinity'",
    milliseconds: " * interval '1 ms'",
    // Whatever `standard_conforming_strings` says.
    bytes: [r"E'\\x", "'::bytea"],
    first_parameter: "$1",
    skip_locked: " FOR UPDATE SKIP LOCKED",
    // The statements of one message are a transaction.
    transaction: [
        concat!(
            "set transaction isolation level read committed; set local lock_timeout = ",
            lock_timeout!(),
            "; "
        ),
        "",
    ],
    insert: ["INSERT", " ON CONFLICT DO NOTHING"],
    rows: ["VALUES (", "), (", ")"],
    receipt: |statements, lease, record, ttl| {
        let upsert = Upsert {
            id: &statements.bytes(lease.id.as_bytes()),
            owner: &statements.bytes(&lease.owner),
            record,
            // Before Postgres 15 each number has 32 bits.
            ttl: &format!("interval '{} h {} ms'", millis(ttl) / HOUR, millis(ttl) % HOUR),
            idle_limit: &format!("'{}'", idle_limit(lease)),
            is_open: "claim.lease_until IS NOT NULL",
        };
        upsert.statement(statements)
    },
    has_one_writer: false,
    time_limit: ROUND_TRIP_LIMIT,
};

/// Ends a claim inside a handler's transaction. All are SQL expressions.
pub(super) struct Upsert<'a> {
    pub(super) id: &'a str,
    pub(super) owner: &'a str,
    pub(super) record: &'a str,
    pub(super) ttl: &'a str,
    /// Frees the row's lock if the holder freezes or is cut off before its commit.
    pub(super) idle_limit: &'a str,
    /// What must be true of the row `claim`, besides its owner.
    pub(super) is_open: &'a str,
}

impl Upsert<'_> {
    /// An update cannot fail for want of a row. This leaves one without the owner in that case, and
    /// then fails on the timeout's value, which undoes it.
    pub(super) fn statement(&self, statements: &Statements) -> String {
        let Self { id, owner, record, ttl, idle_limit, is_open } = self;
        format!(
            "INSERT INTO {} AS claim (id, expires_at, data) VALUES ({id}, {} + {ttl}, {record}) \
             ON CONFLICT (id) DO UPDATE SET data = excluded.data, expires_at = excluded.expires_at, \
             lease_until = NULL, earlier_expiry = NULL, owner = CASE WHEN {is_open} THEN claim.owner END \
             RETURNING set_config('idle_in_transaction_session_timeout', \
             CASE WHEN owner = {owner} THEN {idle_limit} ELSE '{LOST}' END, true)",
            statements.table, statements.dialect.now
        )
    }
}

pub(super) fn idle_limit(lease: &Lease) -> String {
    millis(lease.length).min(i32::MAX as u64).to_string()
}

// Each array is behind a `SELECT`. If the planner saw its length, it would plan every batch afresh.
impl Driver for Postgres {
    async fn query(
        connection: &mut PgConnection,
        sql: String,
        bytes: Option<Bytes>,
    ) -> sqlx::Result<Output> {
        output_of!(connection, sql, bytes).await
    }

    async fn claim(
        connection: &mut PgConnection,
        statements: &Statements,
        claims: &[(Lease, Bytes)],
        follows_failure: bool,
    ) -> sqlx::Result<Output> {
        // A prepared statement is cheaper, but can neither choose its isolation nor limit its wait for
        // a locked table, behind which sessions must not pile up.
        if follows_failure || !statements.is_read_committed {
            return Self::query(connection, statements.claim(claims), None).await;
        }
        let is_new = concat!(
            "id NOT IN (SELECT id FROM standing) AND (SELECT set_config('lock_timeout', ",
            lock_timeout!(),
            ", true)) IS NOT NULL"
        );
        let sql = format!(
            "WITH asked {ASKED} AS (SELECT * FROM unnest((SELECT $1), (SELECT $2), (SELECT $3), (SELECT $4), (SELECT $5))), \
             standing AS ({}), made AS ({} RETURNING {}) TABLE standing UNION ALL TABLE made",
            look_up_each(statements, "asked", true),
            statements.insert("", is_new),
            statements.columns("data")
        );
        let leases = || claims.iter().map(|(lease, _)| lease);
        let query = sqlx::query(AssertSqlSafe(sql))
            .bind(Vec::from_iter(leases().map(|lease| lease.id.as_bytes())))
            .bind(Vec::from_iter(leases().map(|lease| lease.owner)))
            .bind(Vec::from_iter(leases().map(|lease| millis(lease.length) as i64)))
            .bind(Vec::from_iter(leases().map(|lease| lease.life_ms() as i64)))
            .bind(Vec::from_iter(claims.iter().map(|(_, trace)| &trace[..])));
        output_of!(connection, query).await
    }

    async fn read(
        connection: &mut PgConnection,
        statements: &Statements,
        ids: &[RecordId],
        has_data: bool,
    ) -> sqlx::Result<Output> {
        let sql = look_up_each(statements, "unnest((SELECT $1)) AS asked (id)", has_data);
        let ids = Vec::from_iter(ids.iter().map(RecordId::as_bytes));
        output_of!(connection, sqlx::query(AssertSqlSafe(sql)).bind(ids)).await
    }

    async fn forget_plans(connection: &mut PgConnection) -> sqlx::Result<()> {
        connection.clear_cached_statements().await
    }
}

/// Looks up each id of a table named `asked` on its own.
fn look_up_each(statements: &Statements, asked: &str, has_data: bool) -> String {
    let row = statements.select("id = asked.id", &small_data(has_data));
    format!("SELECT found.* FROM {asked}, LATERAL ({row} LIMIT 1) AS found")
}
