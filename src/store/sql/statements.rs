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

/// The columns of a table of claims.
pub(super) const ASKED: &str = "(id, owner, lease_ms, life_ms, trace)";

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
    /// Ends a claim inside a handler's transaction with a record for this long, and fails if the row
    /// is not that claim. It gets the record as SQL.
    pub(super) receipt: fn(&Statements, &Lease, &str, Duration) -> String,
    /// Whether even a write that changes nothing waits for every other.
    pub(super) has_one_writer: bool,
    pub(super) time_limit: Duration,
}

pub(super) struct Statements {
    pub(super) dialect: &'static Dialect,
    pub(super) table: String,
    /// Whether a session's own isolation suits claims, so that they need not choose one.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub(super) is_read_committed: bool,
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

    pub(super) fn claim(&self, claims: &[(Lease, Bytes)]) -> String {
        let [before, between, after] = self.dialect.rows;
        let row = |(lease, trace): &(Lease, Bytes)| {
            let (id, owner, trace) =
                (self.bytes(lease.id.as_bytes()), self.bytes(&lease.owner), self.bytes(trace));
            format!("{id}, {owner}, {}, {}, {trace}", millis(lease.length), lease.life_ms())
        };
        let rows = Vec::from_iter(claims.iter().map(row)).join(between);
        let asked = format!("WITH asked {ASKED} AS ({before}{rows}{after})");
        let is_new = format!(
            "(SELECT 1 FROM {} AS standing WHERE standing.id = asked.id) IS NULL",
            self.table
        );
        let ids = Vec::from_iter(claims.iter().map(|(lease, _)| lease.id));
        self.change(&[&self.insert(&asked, &is_new)], &ids, true)
    }

    /// Makes the rows of `asked` that are new. It locks none that is there, so a replay never waits.
    pub(super) fn insert(&self, with: &str, is_new: &str) -> String {
        let Dialect { now, milliseconds, insert: [insert, or_not], .. } = self.dialect;
        format!(
            "{insert} INTO {} (id, owner, lease_until, expires_at, data) {with} \
             SELECT id, owner, {now} + lease_ms{milliseconds}, {now} + life_ms{milliseconds}, trace \
             FROM asked WHERE {is_new}{or_not}",
            self.table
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

    /// `record` is an SQL expression.
    pub(super) fn complete(&self, lease: &Lease, record: &str, ttl: Duration) -> String {
        let changes = self.record_columns(lease, record, ttl);
        format!("UPDATE {} SET {changes} WHERE {}", self.table, self.held_by(lease))
    }

    /// The assignments that make a claim a record. An expiry that stays spares its index a write. The
    /// database has the last word on that, since a receipt may run long after it was issued.
    pub(super) fn record_columns(&self, lease: &Lease, record: &str, ttl: Duration) -> String {
        let expiry = match self.after(ttl) {
            end if lease.expiry_suits(ttl) => {
                format!("CASE WHEN expires_at < {end} THEN {end} ELSE expires_at END")
            }
            end => end,
        };
        format!("data = {record}, expires_at = {expiry}, lease_until = NULL, earlier_expiry = NULL")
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
    pub(super) fn change(&self, changes: &[&str], ids: &[RecordId], has_data: bool) -> String {
        let [begin, commit] = self.dialect.transaction;
        format!("{begin}{}; {}{commit}", changes.join("; "), self.read(ids, has_data))
    }

    pub(super) fn read(&self, ids: &[RecordId], has_data: bool) -> String {
        self.select(&self.ids(ids), &small_data(has_data))
    }

    /// With the id as a parameter, which makes the database answer in binary.
    pub(super) fn fetch(&self) -> String {
        self.select(&format!("id = {}", self.dialect.first_parameter), "data")
    }

    pub(super) fn select(&self, condition: &str, data: &str) -> String {
        format!("SELECT {} FROM {} WHERE {condition}", self.columns(data), self.table)
    }

    /// Those of a `Row`.
    pub(super) fn columns(&self, data: &str) -> String {
        let now = self.dialect.now;
        format!(
            "id, owner, CASE WHEN expires_at <= {now} THEN 0 WHEN lease_until IS NULL THEN 1 \
             WHEN lease_until > {now} THEN 2 ELSE 3 END, CASE WHEN earlier_expiry IS NULL THEN 0 ELSE 1 END, \
             length(data), {data}"
        )
    }
}

/// A large record or trace is fetched apart.
pub(super) fn small_data(is_wanted: bool) -> String {
    match is_wanted {
        true => format!("CASE WHEN length(data) <= {LARGE} THEN data END"),
        false => "NULL".to_owned(),
    }
}
