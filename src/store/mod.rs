//! Where claims and records are kept.
//!
//! | Store | Shared by | A dead holder's key is free |
//! | --- | --- | --- |
//! | [`FileStore`], the default | every process that sees the directory | at once |
//! | [`MemoryStore`] | one process | records die with the process |
//! | `RedisStore`, feature `redis` | a fleet | when its lease ends |
//! | `PostgresStore`, feature `postgres` | a fleet | when its lease ends |
//!
//! A store handles opaque ids and bytes, and knows nothing of HTTP:
//!
//! ```
//! use std::time::Duration;
//!
//! use actix_web_idempotency::{RecordId, store::{Bytes, Claim, MemoryStore, Store}};
//!
//! # actix_web::rt::System::new().block_on(async {
//! let (store, id, ttl) = (MemoryStore::isolated(), RecordId::from([7; 32]), Duration::from_secs(60));
//!
//! let Claim::Won(mut hold) = store.claim(id, b"trace", ttl).await.unwrap() else { panic!() };
//! assert!(matches!(store.claim(id, b"trace", ttl).await, Ok(Claim::Busy)));
//!
//! hold.complete(Bytes::from("record"), ttl).await.unwrap();
//! assert!(matches!(store.claim(id, b"trace", ttl).await, Ok(Claim::Recorded(r)) if r == "record"));
//! # });
//! ```

#[cfg(feature = "testing")]
pub mod conformance;
mod error;
mod expiry;
mod file;
mod id;
#[cfg(any(feature = "redis", feature = "postgres"))]
mod lease;
mod memory;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;

use std::{any::Any, fmt, sync::Arc, time::Duration};

pub use bytes::Bytes;
use futures_util::future::BoxFuture;

pub(crate) use self::expiry::LONGEST_TTL;
#[cfg(feature = "postgres")]
pub use self::postgres::PostgresStore;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use self::{
    error::Error,
    file::FileStore,
    id::{InvalidRecordId, RecordId},
    memory::MemoryStore,
};

/// What a store call returns: `Box::pin(async move { .. })`.
pub type StoreFuture<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Keeps, under each id, nothing, a claim's trace, or a record.
///
/// A store that cannot tell what an id holds must fail: a wrong [`Claim::Won`] is a second order.
/// The middleware drops a call's future after five seconds.
pub trait Store: Send + Sync + 'static {
    /// Returns the id's live record, or tries to become its one holder, in one atomic step.
    ///
    /// A winner's `trace` is stored before this returns. If the holder dies, it stays until at
    /// least `ttl` after the claim. An earlier trace keeps its bytes, and gets the new lifetime.
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim>;

    /// Deletes the id's record or trace, and says whether there was one. A held claim stays.
    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool>;

    /// Names the store and its place for the start-up log, without passwords.
    fn describe(&self) -> String;

    /// Checks the store's settings when a middleware is built. An error stops the start.
    fn open(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Lets an extractor such as `postgres::Tx` find the store whose transaction it opens.
    #[doc(hidden)]
    fn transactions(&self) -> Option<&dyn Any> {
        None
    }
}

/// A store's answer to [`Store::claim`].
pub enum Claim {
    /// The id was unused, and the caller now holds it.
    Won(Box<dyn Hold>),
    /// The caller now holds the id, after a holder whose outcome is unknown.
    Interrupted {
        /// The new claim.
        hold: Box<dyn Hold>,
        /// The trace that the first such holder left.
        trace: Bytes,
    },
    /// A live holder has the id.
    Busy,
    /// The id has this record.
    Recorded(Bytes),
}

/// A won claim. It lasts, however long, until one of its methods succeeds or it is dropped.
///
/// Dropping it has the effect of [`abandon`](Hold::abandon), perhaps a little later.
pub trait Hold: Any + Send {
    /// Replaces the claim with a record that lives for `ttl`. May be called again after an error.
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()>;

    /// Puts the id back as it was before the claim: unused, or with its earlier trace and expiry.
    fn release(&mut self) -> StoreFuture<'_, ()>;

    /// Frees the id and leaves the trace, so that the next claim is [`Claim::Interrupted`].
    fn abandon(&mut self) -> StoreFuture<'_, ()>;
}

impl Claim {
    fn held(hold: impl Hold, earlier_trace: Option<Bytes>) -> Self {
        let hold = Box::new(hold);
        match earlier_trace {
            Some(trace) => Self::Interrupted { hold, trace },
            None => Self::Won(hold),
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Won(_) => "Won",
            Self::Interrupted { .. } => "Interrupted",
            Self::Busy => "Busy",
            Self::Recorded(_) => "Recorded",
        })
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        S::claim(self, id, trace, ttl)
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        S::remove(self, id)
    }

    fn describe(&self) -> String {
        S::describe(self)
    }

    fn open(&self) -> Result<(), Error> {
        S::open(self)
    }

    fn transactions(&self) -> Option<&dyn Any> {
        S::transactions(self)
    }
}
