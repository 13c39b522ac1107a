//! Makes a store of a server's commands.

use std::{
    any::Any,
    fmt,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;

use super::{
    hold::{Kept, LeaseHold},
    keeper::{Farewell, Keeper},
    server::{Lease, LeaseServer, LeaseStatus, twice},
};
use crate::boxed::boxed;
use crate::store::{
    contract::{Claim, Store, StoreFuture, Stored, Traits},
    error::Error,
    expiry::in_whole_millis,
    id::RecordId,
    transfer::READS,
};

const DEFAULT_LEASE: Duration = Duration::from_secs(15);
/// After this many replays in a row the next claim is likely one too, and a plain read settles it.
const RUN_OF_REPLAYS: usize = 8;
const SHORTEST_LEASE: Duration = Duration::from_millis(10);

/// A [`Store`] made of a [`LeaseServer`]. Clones share the server.
pub struct LeaseStore<S> {
    server: Arc<S>,
    length: Duration,
    kept: Arc<OnceLock<Result<Arc<Kept<S>>, String>>>,
}

impl<S: LeaseServer> LeaseStore<S> {
    /// A store with leases of 15 s.
    pub fn new(server: S) -> Self {
        Self { server: Arc::new(server), length: DEFAULT_LEASE, kept: Arc::default() }
    }

    /// Sets how long a dead process's keys stay busy.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(self, length: Duration) -> Self {
        Self { length, kept: Arc::default(), ..self }
    }

    /// The server that this store was made of.
    pub fn server(&self) -> &S {
        &self.server
    }

    #[cfg(feature = "redis")]
    pub(in crate::store) fn with_server(self, server: S) -> Self {
        Self::new(server).lease(self.length)
    }

    fn kept(&self) -> Result<&Arc<Kept<S>>, Error> {
        let kept = self.kept.get_or_init(|| {
            if self.length < SHORTEST_LEASE {
                return Err(format!("`lease` must be at least {SHORTEST_LEASE:?}"));
            }
            let keeper = Keeper::start(Arc::clone(&self.server), in_whole_millis(self.length));
            Ok(Arc::new(Kept {
                replays_in_a_row: 0.into(),
                server: Arc::clone(&self.server),
                keeper: keeper.map_err(|error| error.to_string())?,
            }))
        });
        kept.as_ref().map_err(|cause| Error::unavailable(&**cause))
    }

    async fn claim_by_lease(
        &self,
        id: RecordId,
        trace: &[u8],
        ttl: Duration,
    ) -> Result<Claim, Error> {
        let (kept, lease) = (Arc::clone(self.kept()?), Lease::new(id, self.length, ttl));
        // Renewed from now on: a blocked worker may read the reply long after the server sent it.
        let (slot, unanswered) = kept.keeper.watch(lease);
        let mut hold = LeaseHold { kept, lease, slot, on_drop: None };
        for earlier in &unanswered {
            Box::pin(Farewell::Release.send(&*self.server, earlier)).await?;
        }
        // Without a reply no handler runs, so whatever the server granted is released.
        hold.on_drop = Some(Farewell::Release);
        let status = twice(&*self.server, 0, || self.server.claim(&lease, trace)).await?;
        let replays = &hold.kept.replays_in_a_row;
        replays.store(
            if let LeaseStatus::Recorded(_) = status { replays.load(Relaxed) + 1 } else { 0 },
            Relaxed,
        );
        hold.on_drop = matches!(status, LeaseStatus::Won | LeaseStatus::Interrupted(_))
            .then_some(Farewell::Abandon);
        Ok(match status {
            LeaseStatus::Won => Claim::held(hold, None),
            LeaseStatus::Interrupted(trace) => Claim::held(hold, Some(trace)),
            LeaseStatus::Busy => Claim::Busy,
            LeaseStatus::Recorded(record) => Claim::Recorded(record),
            // If it has just expired, the caller asks again.
            LeaseStatus::Large(size) => {
                Box::pin(self.fetch(id, size)).await?.map_or(Claim::Busy, Claim::Recorded)
            }
        })
    }

    async fn fetch(&self, id: RecordId, size: usize) -> Result<Option<Bytes>, Error> {
        let mut room = READS.room_for(size).await?;
        twice(&*self.server, size, || self.server.fetch(id, size)).await.inspect(|_| room.succeed())
    }
}

impl<S: LeaseServer> Store for LeaseStore<S> {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        match self.kept() {
            Ok(kept) if kept.replays_in_a_row.load(Relaxed) >= RUN_OF_REPLAYS => {
                boxed(|| async move {
                    match twice(&*self.server, 0, || self.server.quick_record(id)).await? {
                        Some(record) => Ok(Claim::Recorded(record)),
                        None => Box::pin(self.claim_by_lease(id, trace, ttl)).await,
                    }
                })
            }
            _ => boxed(|| self.claim_by_lease(id, trace, ttl)),
        }
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(twice(&*self.server, 0, move || self.server.remove(id)))
    }

    fn peek(&self, id: RecordId) -> StoreFuture<'_, Option<Stored>> {
        Box::pin(twice(&*self.server, 0, move || self.server.peek(id)))
    }

    fn describe(&self) -> String {
        self.server.describe()
    }

    fn open(&self) -> Result<(), Error> {
        self.server.open()?;
        self.kept().map(drop)
    }

    fn traits(&self) -> Traits {
        // Each command has its own limit, and a large record may wait for its turn.
        Traits { keeps_time: true, is_sql: self.server.receipts().is_some(), is_in_process: false }
    }

    fn transactions(&self) -> Option<&dyn Any> {
        self.server.transactions()
    }
}

impl<S> Clone for LeaseStore<S> {
    fn clone(&self) -> Self {
        Self { server: Arc::clone(&self.server), length: self.length, kept: Arc::clone(&self.kept) }
    }
}

impl<S: LeaseServer> fmt::Debug for LeaseStore<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeaseStore").field(&self.describe()).finish()
    }
}
