use std::time::Duration;

use actix_web_idempotency::{
    RecordId,
    store::{
        Bytes, Error, MemoryStore, conformance,
        lease::{Lease, LeaseServer, LeaseStatus, LeaseStore},
    },
};

use crate::support::{Backend, shop};

#[allow(dead_code)]
#[path = "../../examples/own_store.rs"]
mod own_store;

use own_store::Table;

const LEASE: Duration = Duration::from_secs(1);

on_stores!([file, unsynced, redis, postgres, sqlite, mariadb, mysql][passes]);

async fn passes(backend: Backend) {
    let open = || shop::open_store(&backend.place, LEASE);
    conformance::run_shared(open().await, open().await, LEASE).await;
}

#[actix_web::test]
async fn the_memory_store_passes_and_so_does_one_without_the_newer_methods() {
    conformance::run(MemoryStore::isolated()).await;
    conformance::run(crate::support::OldStore::default()).await;
}

#[actix_web::test]
async fn an_outsiders_store_passes() {
    let table = Table::default();
    let store = || LeaseStore::new(table.clone()).lease(LEASE);
    conformance::run_shared(store(), store(), LEASE).await;
}

#[actix_web::test]
#[should_panic(expected = "the other handle does not see a claim")]
async fn a_lock_in_the_process_fails() {
    conformance::run_shared(MemoryStore::isolated(), MemoryStore::isolated(), Duration::ZERO).await;
}

struct NeverRenewed(Table);

impl LeaseServer for NeverRenewed {
    async fn claim(&self, lease: &Lease, trace: &[u8]) -> Result<LeaseStatus, Error> {
        self.0.claim(lease, trace).await
    }

    async fn complete(&self, lease: &Lease, record: &Bytes, ttl: Duration) -> Result<bool, Error> {
        self.0.complete(lease, record, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<(), Error> {
        self.0.release(lease).await
    }

    async fn abandon(&self, lease: &Lease) -> Result<(), Error> {
        self.0.abandon(lease).await
    }

    async fn renew(&self, _: &[Lease]) -> Result<(), Error> {
        Ok(())
    }

    async fn remove(&self, id: RecordId) -> Result<bool, Error> {
        self.0.remove(id).await
    }

    fn describe(&self) -> String {
        self.0.describe()
    }
}

#[actix_web::test]
#[should_panic(expected = "lease was not renewed")]
async fn a_lease_that_is_never_renewed_fails() {
    let (table, lease) = (Table::default(), 3 * LEASE);
    let store = || LeaseStore::new(NeverRenewed(table.clone())).lease(lease);
    conformance::run_shared(store(), store(), lease).await;
}
