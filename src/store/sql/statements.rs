//! The lease protocol in SQL. Values are literals that the store itself makes: digests, tokens and
//! sealed bytes in hex, and numbers. So a statement holds no text of a caller's.
//!
//! MySQL assigns from left to right, so each `UPDATE` reads a column before it sets it.

use std::time::Duration;

use bytes::Bytes;

use crate::store::{expiry::millis, id::RecordId, lease::server::Lease, transfer::LARGE};

pub(super) const SWEEP_BATCH: usize = 1000;
/// What the error of a receipt's statement says.
pub(super) const LOST: &str = "the_claim_is_lost_or_in_another_database";

/// The words in which databases differ.
pub(super) struct Dialect {
    /// The start of the statement, not of a slow handler's transaction.
    pub(super) now: &'static str,
    pub(super) long_ago: &'static str,
    /// Turns a number into milliseconds that can be added to a time.
    pub(super) milliseconds: &'static str,
    /// Around bytes in hex.
    pub(super) bytes: [&'static str; 2],
    pub(super) first_parameter: &'static str,
    pub(super) skip_locked: &'static str,
    /// Around statements that commit together.
    pub(super) transaction: [&'static str; 2],
    /// Around an insert that passes over a row which is there already.
    pub(super) insert: [&'static str; 2],
    /// Before, between and after the rows of a table of literals.
    pub(super) rows: [&'static str; 3],
    /// Ends a claim inside a handler's transaction, and fails if the row is not that claim. It gets the
    /// record and its expiry as SQL.
    pub(super) receipt: fn(&Statements, &Lease, &str, &str) -> String,
    /// Reads the rows whose ids are in the parameter, end to end, given a `SELECT` of the row `wanted.id`.
    /// Prepared, that costs a database far less than planning a list of literals.
    pub(super) read_many: Option<fn(&str) -> String>,
    /// Whether even a write that changes nothing waits for every other.
    pub(super) has_one_writer: bool,
    pub(super) time_limit: Duration,
}

pub(super) struct Statements {
    pub(super) dialect: &'static Dialect,
    pub(super) table: String,
}

impl Statements {
    pub(super) fn bytes(&self, bytes: &[u8]) -> String {
        let [start, end] = self.dialect.bytes;
        [start, &hex::encode(bytes), end].concat()
    }

    fn list<'a>(&self, values: impl Iterator<Item = &'a [u8]>) -> String {
        Vec::from_iter(values.map(|value| self.bytes(value))).join(", ")
    }

    fn ids<'a>(&self, ids: impl IntoIterator<Item = &'a RecordId>) -> String {
        format!("id IN ({})", self.list(ids.into_iter().map(|id| &id.as_bytes()[..])))
    }

    pub(super) fn after(&self, time: Duration) -> String {
        format!("{} + {}{}", self.dialect.now, millis(time), self.dialect.milliseconds)
    }

    /// The row, while it is this owner's claim. Its lease may have ended.
    pub(super) fn held_by(&self, lease: &Lease) -> String {
        let (id, owner) = (self.bytes(lease.id.as_bytes()), self.bytes(&lease.owner));
        format!("id = {id} AND owner = {owner} AND lease_until IS NOT NULL")
    }

    /// Makes the rows that are missing. It locks none that is there, so a replay never waits.
    pub(super) fn insert(&self, claims: &[(Lease, Bytes)]) -> String {
        let Dialect {
            now,
            milliseconds,
            insert: [insert, or_not],
            rows: [before, between, after],
            ..
        } = self.dialect;
        let row = |(lease, trace): &(Lease, Bytes)| {
            let (id, owner, trace) =
                (self.bytes(lease.id.as_bytes()), self.bytes(&lease.owner), self.bytes(trace));
            format!(
                "{id}, {owner}, {}, {}, {trace}",
                millis(lease.length),
                millis(lease.length) + millis(lease.ttl)
            )
        };
        let (table, rows) = (&self.table, Vec::from_iter(claims.iter().map(row)).join(between));
        format!(
            "{insert} INTO {table} (id, owner, lease_until, expires_at, data) \
             WITH asked (id, owner, lease_ms, life_ms, trace) AS ({before}{rows}{after}) \
             SELECT id, owner, {now} + lease_ms{milliseconds}, {now} + life_ms{milliseconds}, trace FROM asked \
             WHERE (SELECT 1 FROM {table} AS standing WHERE standing.id = asked.id) IS NULL{or_not}"
        )
    }

    /// Claims a row that has expired, or whose lease has ended.
    pub(super) fn take_over(&self, lease: &Lease, trace: &[u8]) -> String {
        let (now, owner, end) =
            (self.dialect.now, self.bytes(&lease.owner), self.after(lease.length));
        format!(
            "UPDATE {} SET data = CASE WHEN expires_at <= {now} THEN {} ELSE data END, \
             earlier_expiry = CASE WHEN expires_at <= {now} THEN NULL WHEN owner = {owner} THEN earlier_expiry ELSE expires_at END, \
             owner = {owner}, lease_until = {end}, expires_at = {end} + {}{} \
             WHERE {} AND (expires_at <= {now} OR lease_until <= {now})",
            self.table,
            self.bytes(trace),
            millis(lease.ttl),
            self.dialect.milliseconds,
            self.ids([&lease.id])
        )
    }

    /// All three are SQL expressions.
    pub(super) fn complete(&self, claim: &str, record: &str, expiry: &str) -> String {
        format!(
            "UPDATE {} SET data = {record}, expires_at = {expiry}, lease_until = NULL, earlier_expiry = NULL WHERE {claim}",
            self.table
        )
    }

    /// `trace` is an SQL expression for this many bytes.
    pub(super) fn checkpoint(&self, lease: &Lease, trace: &str, length: usize) -> String {
        format!(
            "UPDATE {} SET data = {trace} WHERE {} AND length(data) <= {length}",
            self.table,
            self.held_by(lease)
        )
    }

    pub(super) fn release(&self, lease: &Lease) -> String {
        let restore = self.let_go(lease, "earlier_expiry");
        format!(
            "DELETE FROM {} WHERE {} AND earlier_expiry IS NULL; {restore}",
            self.table,
            self.held_by(lease)
        )
    }

    pub(super) fn abandon(&self, lease: &Lease) -> String {
        self.let_go(lease, &self.after(lease.ttl))
    }

    fn let_go(&self, lease: &Lease, expiry: &str) -> String {
        format!(
            "UPDATE {} SET expires_at = {expiry}, owner = NULL, lease_until = {}, earlier_expiry = NULL WHERE {}",
            self.table,
            self.dialect.long_ago,
            self.held_by(lease)
        )
    }

    pub(super) fn renew(&self, ids: &[RecordId], leases: &[Lease]) -> String {
        let end = self.after(leases.first().map_or(Duration::ZERO, |lease| lease.length));
        let [begin, commit] = self.dialect.transaction;
        format!(
            "{begin}UPDATE {} SET expires_at = {end} + (expires_at - lease_until), lease_until = {end} \
             WHERE {} AND owner IN ({}) AND lease_until IS NOT NULL{commit}",
            self.table,
            self.ids(ids),
            self.list(leases.iter().map(|lease| &lease.owner[..]))
        )
    }

    /// A locked row is being completed. Waiting for it would hold up every other in the batch.
    pub(super) fn unlocked(&self, leases: &[Lease]) -> String {
        self.select(
            &format!(
                "{}{}",
                self.ids(leases.iter().map(|lease| &lease.id)),
                self.dialect.skip_locked
            ),
            "NULL",
        )
    }

    pub(super) fn expired(&self) -> String {
        let Dialect { now, skip_locked, .. } = self.dialect;
        self.select(
            &format!("expires_at <= {now} ORDER BY expires_at LIMIT {SWEEP_BATCH}{skip_locked}"),
            "NULL",
        )
    }

    pub(super) fn delete_expired(&self, ids: &[RecordId]) -> String {
        format!(
            "DELETE FROM {} WHERE {} AND expires_at <= {}",
            self.table,
            self.ids(ids),
            self.dialect.now
        )
    }

    pub(super) fn remove(&self, id: &RecordId) -> String {
        let (row, now) = (self.ids([id]), self.dialect.now);
        format!(
            "DELETE FROM {} WHERE {row} AND (lease_until IS NULL OR lease_until <= {now})",
            self.table
        )
    }

    /// Runs the changes in one transaction, and reads the rows as it leaves them.
    pub(super) fn batch<'a>(
        &self,
        changes: &[&str],
        ids: impl IntoIterator<Item = &'a RecordId>,
        has_data: bool,
    ) -> String {
        let read = self.select(&self.ids(ids), &small_data(has_data));
        let [begin, commit] = self.dialect.transaction;
        if changes.is_empty() {
            read
        } else {
            format!("{begin}{}; {read}{commit}", changes.join("; "))
        }
    }

    pub(super) fn read_many(&self, has_data: bool) -> Option<String> {
        Some(self.dialect.read_many?(&self.select("id = wanted.id", &small_data(has_data))))
    }

    /// With the id as a parameter, which makes the database answer in binary.
    pub(super) fn fetch(&self) -> String {
        self.select(&format!("id = {}", self.dialect.first_parameter), "data")
    }

    /// The columns of a `Row`.
    fn select(&self, condition: &str, data: &str) -> String {
        let now = self.dialect.now;
        format!(
            "SELECT id, owner, CASE WHEN expires_at <= {now} THEN 0 WHEN lease_until IS NULL THEN 1 \
             WHEN lease_until > {now} THEN 2 ELSE 3 END, CASE WHEN earlier_expiry IS NULL THEN 0 ELSE 1 END, \
             length(data), {data} FROM {} WHERE {condition}",
            self.table
        )
    }
}

/// A large record or trace is fetched apart.
fn small_data(is_wanted: bool) -> String {
    match is_wanted {
        true => {
            format!("CASE WHEN length(data) <= {LARGE} THEN data END")
        }
        false => "NULL".to_owned(),
    }
}
