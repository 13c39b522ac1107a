//! A memory store whose calls a test can count and spoil.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web_idempotency::{
    RecordId,
    store::{Bytes, Claim, Error, MemoryStore, Store, StoreFuture},
};

type Tamper = Box<dyn Fn(&mut Vec<u8>) + Send>;

pub(crate) struct Spy {
    inner: MemoryStore,
    pub(crate) claims: AtomicUsize,
    pub(crate) is_down: AtomicBool,
    /// Changes each record and trace on its way out.
    pub(crate) tamper: Mutex<Option<Tamper>>,
}

impl Spy {
    pub(crate) fn new() -> Arc<Self> {
        let (claims, is_down, tamper) = Default::default();
        Arc::new(Self { inner: MemoryStore::isolated(), claims, is_down, tamper })
    }

    fn tampered(&self, bytes: Bytes) -> Bytes {
        let mut bytes = bytes.to_vec();
        self.tamper.lock().unwrap().iter().for_each(|tamper| tamper(&mut bytes));
        bytes.into()
    }
}

impl Store for Spy {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(async move {
            self.claims.fetch_add(1, SeqCst);
            if self.is_down.load(SeqCst) {
                return Err(Error::unavailable("secret-host is down"));
            }
            Ok(match self.inner.claim(id, trace, ttl).await? {
                Claim::Recorded(record) => Claim::Recorded(self.tampered(record)),
                Claim::Interrupted { hold, trace } => {
                    Claim::Interrupted { hold, trace: self.tampered(trace) }
                }
                other => other,
            })
        })
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        self.inner.remove(id)
    }

    fn describe(&self) -> String {
        "a spy".to_owned()
    }
}
