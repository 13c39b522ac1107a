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
    store::{Bytes, Claim, Error, Hold, MemoryStore, Store, StoreFuture},
};

type Tamper = Box<dyn Fn(&mut Vec<u8>) + Send>;

pub(crate) struct Spy {
    inner: MemoryStore,
    pub(crate) claims: AtomicUsize,
    pub(crate) checkpoints: Arc<AtomicUsize>,
    pub(crate) is_down: AtomicBool,
    /// Changes each record and trace on its way out.
    pub(crate) tamper: Mutex<Option<Tamper>>,
}

impl Spy {
    pub(crate) fn new() -> Arc<Self> {
        let (claims, checkpoints, is_down, tamper) = Default::default();
        Arc::new(Self { inner: MemoryStore::isolated(), claims, checkpoints, is_down, tamper })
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
                Claim::Won(hold) => {
                    Claim::Won(Box::new(Counted(hold, Arc::clone(&self.checkpoints))))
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

/// The methods that a hold has always had.
macro_rules! pass_endings_on {
    () => {
        fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
            self.0.complete(record, ttl)
        }

        fn release(&mut self) -> StoreFuture<'_, ()> {
            self.0.release()
        }

        fn abandon(&mut self) -> StoreFuture<'_, ()> {
            self.0.abandon()
        }
    };
}

struct Counted(Box<dyn Hold>, Arc<AtomicUsize>);

impl Hold for Counted {
    pass_endings_on!();

    fn checkpoint(&mut self, trace: Bytes) -> StoreFuture<'_, ()> {
        self.1.fetch_add(1, SeqCst);
        self.0.checkpoint(trace)
    }
}

/// Has only what a store needed in 0.1.0.
pub(crate) struct OldStore(MemoryStore);

struct OldHold(Box<dyn Hold>);

impl Default for OldStore {
    fn default() -> Self {
        Self(MemoryStore::isolated())
    }
}

impl Hold for OldHold {
    pass_endings_on!();
}

impl Store for OldStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(async move {
            Ok(match self.0.claim(id, trace, ttl).await? {
                Claim::Won(hold) => Claim::Won(Box::new(OldHold(hold))),
                other => other,
            })
        })
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        self.0.remove(id)
    }

    fn describe(&self) -> String {
        "an old store".to_owned()
    }
}
