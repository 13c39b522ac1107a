//! The commands of one kind of server.

use std::{
    any::Any,
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::time::timeout;

use crate::store::{
    contract::{ReceiptWriter, StoreFuture, Stored},
    error::Error,
    expiry::{in_whole_millis, millis},
    id::RecordId,
    transfer::time_for,
};

/// For one round trip.
pub(in crate::store) const ROUND_TRIP_LIMIT: Duration = Duration::from_secs(2);
/// Lets a server notice its own limit first.
const GRACE: Duration = Duration::from_millis(400);

/// One claim's terms. Both times count by the server's clock.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lease {
    /// What is claimed.
    pub id: RecordId,
    /// A random token that no other claim has.
    pub owner: [u8; 16],
    /// How long the claim lasts without a renewal.
    pub length: Duration,
    /// How long the trace outlives the lease.
    pub ttl: Duration,
    /// Before the server can have seen it.
    asked: Instant,
}

#[cfg_attr(
    not(any(feature = "redis", feature = "postgres", feature = "sqlite", feature = "mysql")),
    allow(dead_code)
)]
impl Lease {
    #[inline]
    pub(in crate::store) fn new(id: RecordId, length: Duration, ttl: Duration) -> Self {
        Self {
            id,
            owner: rand::random::<u128>().to_le_bytes(),
            length: in_whole_millis(length),
            ttl: in_whole_millis(ttl),
            asked: Instant::now(),
        }
    }

    /// How long a claim that is not renewed stays on the server.
    pub(in crate::store) fn life_ms(&self) -> u64 {
        millis(self.length) + millis(self.ttl)
    }

    /// Whether a record with this TTL may keep the claim's expiry, which is cheaper than setting one.
    /// While the lease lasts, that is at least the TTL from now, and here at most a thousandth more.
    pub(in crate::store) fn expiry_suits(&self, ttl: Duration) -> bool {
        ttl == self.ttl && self.length <= ttl / 1000 && self.asked.elapsed() < self.length
    }
}

/// A server's answer to [`LeaseServer::claim`].
#[derive(Debug)]
#[non_exhaustive]
pub enum LeaseStatus {
    /// The owner has the id, which was unused.
    Won,
    /// The owner has the id, after a holder that left this trace.
    Interrupted(Bytes),
    /// Another owner's lease has not ended.
    Busy,
    /// The id has this record.
    Recorded(Bytes),
    /// The id has a record of this size, which [`LeaseServer::fetch`] reads.
    Large(usize),
}

/// The commands of one kind of server. Implement them as `async fn`.
///
/// Each must be atomic on the server, and must do no harm when it is repeated. Each but `claim` acts
/// only while the lease's owner still has the claim, even one whose lease has ended. They are called
/// on the workers' runtimes and on one of the store's own, and are dropped soon after their time limit.
pub trait LeaseServer: Send + Sync + 'static {
    /// Returns the id's live record, or gives the id to the owner unless another's lease lasts.
    ///
    /// On an unused or expired id it stores `trace`. Otherwise the earlier trace stays, and its
    /// expiry is kept for `release`. The same owner gets the same answer again.
    fn claim(
        &self,
        lease: &Lease,
        trace: &[u8],
    ) -> impl Future<Output = Result<LeaseStatus, Error>> + Send;

    /// Replaces the claim with a record that lives for `ttl`. Says whether the id now has this owner's
    /// record.
    fn complete(
        &self,
        lease: &Lease,
        record: &Bytes,
        ttl: Duration,
    ) -> impl Future<Output = Result<bool, Error>> + Send;

    /// Deletes the claim, or puts the earlier trace back with its expiry. It leaves a record alone.
    fn release(&self, lease: &Lease) -> impl Future<Output = Result<(), Error>> + Send;

    /// Ends the lease now and clears its owner. The trace stays for the lease's `ttl`.
    fn abandon(&self, lease: &Lease) -> impl Future<Output = Result<(), Error>> + Send;

    /// Starts these leases afresh, and moves their traces' expiry with them.
    fn renew(&self, leases: &[Lease]) -> impl Future<Output = Result<(), Error>> + Send;

    /// Deletes the id's record or trace, unless a lease on it lasts. Says whether there was one.
    fn remove(&self, id: RecordId) -> impl Future<Output = Result<bool, Error>> + Send;

    /// Names the store and its place for the start-up log, without passwords.
    fn describe(&self) -> String;

    /// Replaces the claim's trace, for steps. Says whether the owner still has the claim.
    ///
    /// A trace only grows. Keep a stored one that is longer: this command has then arrived late.
    fn checkpoint(
        &self,
        lease: &Lease,
        trace: &Bytes,
    ) -> impl Future<Output = Result<bool, Error>> + Send {
        let _ = (lease, trace);
        async { Err(Error::Unsupported("LeaseServer::checkpoint")) }
    }

    /// Says what the id holds, and changes nothing.
    fn peek(&self, id: RecordId) -> impl Future<Output = Result<Option<Stored>, Error>> + Send {
        let _ = id;
        async { Err(Error::Unsupported("LeaseServer::peek")) }
    }

    /// Reads a record that `claim` called [`Large`](LeaseStatus::Large), apart from other commands.
    /// `None` if it has gone since.
    fn fetch(
        &self,
        id: RecordId,
        size: usize,
    ) -> impl Future<Output = Result<Option<Bytes>, Error>> + Send {
        let _ = (id, size);
        async { Err(Error::Unsupported("LeaseServer::fetch")) }
    }

    /// Deletes a batch of expired entries, and says whether more may be left. A server that expires
    /// them by itself needs none.
    fn sweep(&self) -> impl Future<Output = Result<bool, Error>> + Send {
        async { Ok(false) }
    }

    /// Checks the server's settings when a middleware is built. An error stops the start.
    fn open(&self) -> Result<(), Error> {
        Ok(())
    }

    /// How long one command may take. A failed one is sent once more. The default is two seconds.
    fn time_limit(&self) -> Duration {
        ROUND_TRIP_LIMIT
    }

    /// Whether each command ends within the time limit by itself.
    #[doc(hidden)]
    fn keeps_time(&self) -> bool {
        false
    }

    /// A live record that is small, by a read that costs less than a claim. `None` proves nothing.
    #[doc(hidden)]
    fn quick_record(
        &self,
        _id: RecordId,
    ) -> impl Future<Output = Result<Option<Bytes>, Error>> + Send {
        async { Ok(None) }
    }

    #[doc(hidden)]
    fn receipts(&self) -> Option<&dyn Receipts> {
        None
    }

    #[doc(hidden)]
    fn transactions(&self) -> Option<&dyn Any> {
        None
    }
}

/// What a SQL server adds.
#[doc(hidden)]
pub trait Receipts: Sync {
    fn writer(&self, lease: Lease, ttl: Duration) -> ReceiptWriter;

    fn has_committed<'a>(&'a self, lease: &'a Lease) -> StoreFuture<'a, bool>;
}

/// Repeats a failed command once, for a lost reply or a connection that had gone stale. `size` is
/// that of the record that it moves.
pub(super) async fn twice<T, F: Future<Output = Result<T, Error>>>(
    server: &impl LeaseServer,
    size: usize,
    command: impl Fn() -> F,
) -> Result<T, Error> {
    let (limit, mut is_repeat) =
        (server.time_limit().saturating_add(GRACE + time_for(size)), false);
    loop {
        let result = match server.keeps_time() {
            true => command().await,
            false => Box::pin(timeout(limit, command())).await.unwrap_or(Err(Error::TimedOut)),
        };
        match result {
            Err(Error::Unavailable(_) | Error::TimedOut) if !is_repeat => is_repeat = true,
            result => return result,
        }
    }
}
