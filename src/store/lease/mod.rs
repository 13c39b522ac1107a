//! Claims on a server that cannot see a holder die: each has an owner token and a lease.

mod keeper;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;

use self::keeper::Keeper;
use super::{Claim, Error, Hold, RecordId, StoreFuture, expiry};

pub(super) const DEFAULT_LEASE: Duration = Duration::from_secs(15);
const SHORTEST_LEASE: Duration = Duration::from_millis(10);
/// For one round trip. Two fit into the middleware's limit for a call.
pub(super) const ROUND_TRIP_LIMIT: Duration = Duration::from_secs(2);

/// One claim's terms.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub(super) id: RecordId,
    pub(super) owner: [u8; 16],
    pub(super) length_ms: u64,
    /// How long the trace outlives the lease.
    pub(super) ttl_ms: u64,
}

pub(super) enum Reply {
    /// With the trace of an earlier holder, if any.
    Won(Option<Bytes>),
    Busy,
    Recorded(Bytes),
}

/// A way to end a claim without a record; see [`Hold`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Release,
    Abandon,
}

/// The commands of one kind of server. Each acts only for the lease's owner, and may be repeated.
pub(super) trait Server: Send + Sync + 'static {
    fn claim(&self, lease: &Lease, trace: &[u8]) -> impl Call<Reply>;

    /// Says whether the owner still had the claim.
    fn complete(&self, lease: &Lease, record: &Bytes, ttl_ms: u64) -> impl Call<bool>;

    /// Says whether the owner still had the claim.
    fn end(&self, lease: &Lease, ending: Ending) -> impl Call<bool>;

    fn renew(&self, leases: &[Lease]) -> impl Call<()>;

    /// Deletes a batch of expired entries, and says whether more may be left.
    fn sweep(&self) -> impl Call<bool>;

    /// The same server, over connections that no handler uses. Called on the keeper's thread.
    fn for_keeper(&self) -> Self;
}

pub(super) trait Call<T>: Future<Output = Result<T, Error>> + Send {}

impl<T, F: Future<Output = Result<T, Error>> + Send> Call<T> for F {}

/// A server with this process's claims on it.
pub(super) struct Leases<S> {
    pub(super) server: Arc<S>,
    pub(super) length: Duration,
    keeper: OnceLock<Result<Keeper, String>>,
}

impl<S: Server> Leases<S> {
    pub(super) fn new(server: Arc<S>, length: Duration) -> Arc<Self> {
        let keeper = OnceLock::new();
        Arc::new(Self { server, length, keeper })
    }

    pub(super) fn open(&self) -> Result<(), Error> {
        self.keeper().map(drop)
    }

    fn keeper(&self) -> Result<&Keeper, Error> {
        let keeper = self.keeper.get_or_init(|| {
            if self.length < SHORTEST_LEASE {
                return Err(format!("`lease` must be at least {SHORTEST_LEASE:?}"));
            }
            let length = Duration::from_millis(expiry::millis(self.length));
            Keeper::start(Arc::clone(&self.server), length).map_err(|error| error.to_string())
        });
        keeper.as_ref().map_err(|cause| Error::unavailable(&**cause))
    }

    pub(super) async fn claim(
        self: &Arc<Self>,
        id: RecordId,
        trace: &[u8],
        ttl: Duration,
    ) -> Result<Claim, Error> {
        let lease = Lease {
            id,
            owner: rand::random(),
            length_ms: expiry::millis(self.length),
            ttl_ms: expiry::millis(ttl),
        };
        // Renewed from now on: a blocked worker may read the reply long after the server sent it.
        self.keeper()?.watch(lease);
        // Without a reply no handler runs, so whatever the server granted is released.
        let mut hold =
            LeaseHold { leases: Arc::clone(self), lease, on_drop: Some(Ending::Release) };
        let reply = twice(|| self.server.claim(&lease, trace)).await?;
        hold.on_drop = matches!(reply, Reply::Won(_)).then_some(Ending::Abandon);
        Ok(match reply {
            Reply::Won(trace) => Claim::held(hold, trace),
            Reply::Busy => Claim::Busy,
            Reply::Recorded(record) => Claim::Recorded(record),
        })
    }
}

/// Repeats a failed command once, for a lost reply or a connection that had gone stale.
pub(super) async fn twice<T, F: Call<T>>(command: impl Fn() -> F) -> Result<T, Error> {
    let mut is_repeat = false;
    loop {
        match command().await {
            Err(Error::Unavailable(_) | Error::TimedOut) if !is_repeat => is_repeat = true,
            result => return result,
        }
    }
}

pub(super) struct LeaseHold<S: Server> {
    leases: Arc<Leases<S>>,
    pub(super) lease: Lease,
    /// What the keeper must still tell the server.
    on_drop: Option<Ending>,
}

impl<S: Server> LeaseHold<S> {
    /// Notes that the server holds no claim of this owner any more.
    pub(super) fn ended(&mut self) {
        self.on_drop = None;
    }

    /// Notes the TTL of a record, so that the sweep comes soon after it ends.
    pub(super) fn record_ttl(&self, ttl: Duration) -> Result<u64, Error> {
        self.leases.keeper()?.note_ttl(ttl);
        Ok(expiry::millis(ttl))
    }

    fn end(&mut self, ending: Ending) -> StoreFuture<'_, ()> {
        self.on_drop = self.on_drop.and(Some(ending));
        Box::pin(async move {
            twice(|| self.leases.server.end(&self.lease, ending)).await?;
            self.ended();
            Ok(())
        })
    }
}

impl<S: Server> Hold for LeaseHold<S> {
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            let ttl_ms = self.record_ttl(ttl)?;
            let owned = twice(|| self.leases.server.complete(&self.lease, &record, ttl_ms)).await?;
            self.ended();
            owned.then_some(()).ok_or(Error::ClaimLost)
        })
    }

    fn release(&mut self) -> StoreFuture<'_, ()> {
        self.end(Ending::Release)
    }

    fn abandon(&mut self) -> StoreFuture<'_, ()> {
        self.end(Ending::Abandon)
    }
}

impl<S: Server> Drop for LeaseHold<S> {
    fn drop(&mut self) {
        if let Ok(keeper) = self.leases.keeper() {
            keeper.unwatch(self.lease, self.on_drop);
        }
    }
}
