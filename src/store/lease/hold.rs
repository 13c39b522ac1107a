//! A claim that this process has, or has asked for.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use bytes::Bytes;

use super::{
    keeper::{Farewell, Keeper},
    server::{Lease, LeaseServer, twice},
};
use crate::boxed::boxed;
use crate::store::{
    contract::{Hold, ReceiptWriter, StoreFuture},
    error::Error,
    expiry,
};

/// A server with the thread that keeps this process's claims on it.
pub(super) struct Kept<S> {
    pub(super) server: Arc<S>,
    pub(super) keeper: Keeper,
    pub(super) replays_in_a_row: AtomicUsize,
}

pub(in crate::store) struct LeaseHold<S> {
    pub(super) kept: Arc<Kept<S>>,
    pub(in crate::store) lease: Lease,
    /// Where the keeper has the lease.
    pub(super) slot: usize,
    /// What the keeper must still tell the server.
    pub(super) on_drop: Option<Farewell>,
}

impl<S: LeaseServer> LeaseHold<S> {
    #[cfg(feature = "postgres")]
    pub(in crate::store) fn server(&self) -> &S {
        &self.kept.server
    }

    /// Notes that the server holds no claim of this owner any more.
    pub(in crate::store) fn ended(&mut self) {
        self.on_drop = None;
    }

    /// Notes the TTL of a record, so that the sweep comes soon after it ends.
    pub(in crate::store) fn record_ttl(&self, ttl: Duration) -> Duration {
        self.kept.keeper.note_ttl(ttl);
        expiry::in_whole_millis(ttl)
    }

    fn end(&mut self, farewell: Farewell) -> StoreFuture<'_, ()> {
        self.on_drop = self.on_drop.and(Some(farewell));
        Box::pin(async move {
            farewell.send(&*self.kept.server, &self.lease).await?;
            self.ended();
            Ok(())
        })
    }
}

impl<S: LeaseServer> Hold for LeaseHold<S> {
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
        boxed(|| async move {
            let ttl = self.record_ttl(ttl);
            let owned = twice(&*self.kept.server, record.len(), || {
                self.kept.server.complete(&self.lease, &record, ttl)
            })
            .await?;
            self.ended();
            owned.then_some(()).ok_or(Error::ClaimLost)
        })
    }

    fn release(&mut self) -> StoreFuture<'_, ()> {
        self.end(Farewell::Release)
    }

    fn abandon(&mut self) -> StoreFuture<'_, ()> {
        self.end(Farewell::Abandon)
    }

    fn checkpoint(&mut self, trace: Bytes) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            let server = &*self.kept.server;
            twice(server, trace.len(), || server.checkpoint(&self.lease, &trace))
                .await?
                .then_some(())
                .ok_or(Error::ClaimLost)
        })
    }

    fn keeps_time(&self) -> bool {
        self.kept.server.keeps_time()
    }

    fn receipt_writer(&self, ttl: Duration) -> Option<ReceiptWriter> {
        Some(self.kept.server.receipts()?.writer(self.lease, self.record_ttl(ttl)))
    }

    fn has_receipt(&mut self) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            let has_committed = match self.kept.server.receipts() {
                Some(receipts) => receipts.has_committed(&self.lease).await?,
                None => false,
            };
            self.on_drop = self.on_drop.filter(|_| !has_committed);
            Ok(has_committed)
        })
    }
}

impl<S> Drop for LeaseHold<S> {
    fn drop(&mut self) {
        self.kept.keeper.unwatch(self.slot, self.on_drop);
    }
}
