//! What a store must do.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{error::Error, id::RecordId};

/// What a store call returns: `Box::pin(async move { .. })`.
pub type StoreFuture<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Keeps, under each id, nothing, a claim's trace, or a record.
///
/// A store that cannot tell what an id holds must fail: a wrong [`Claim::Won`] is a second order.
/// The middleware drops a call's future after five seconds, and four more for each MiB of a large
/// record. For a server that cannot see a holder die, build on [`lease`](super::lease).
pub trait Store: Send + Sync + 'static {
    /// Returns the id's live record, or tries to become its one holder, in one atomic step.
    ///
    /// A winner's `trace` is stored before this returns. If the holder dies, it stays until at
    /// least `ttl` after the claim. An earlier trace keeps its bytes, and gets the new lifetime.
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim>;

    /// Deletes the id's record or trace, and says whether there was one. A held claim stays.
    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool>;

    /// Says what the id holds, and changes nothing. [`Idempotency::find`](crate::Idempotency::find)
    /// needs it.
    fn peek(&self, id: RecordId) -> StoreFuture<'_, Option<Stored>> {
        let _ = id;
        Box::pin(async { Err(Error::Unsupported("Store::peek")) })
    }

    /// Names the store and its place for the start-up log, without passwords.
    fn describe(&self) -> String;

    /// Checks the store's settings when a middleware is built. An error stops the start.
    fn open(&self) -> Result<(), Error> {
        Ok(())
    }

    #[doc(hidden)]
    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// Lets an extractor such as `postgres::Tx` find the store whose transaction it opens.
    #[doc(hidden)]
    fn transactions(&self) -> Option<&dyn Any> {
        None
    }
}

/// What the middleware may assume of this crate's own stores.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// Then a claim needs no time limit from outside.
    pub(crate) keeps_time: bool,
    pub(crate) is_sql: bool,
    /// Then its bytes never leave the process, and need no seal.
    pub(crate) is_in_process: bool,
}

/// Makes the statement that ends one claim with a record.
#[doc(hidden)]
pub(crate) type ReceiptWriter = Box<dyn Fn(&[u8]) -> String + Send + Sync>;

/// A store's answer to [`Store::claim`].
pub enum Claim {
    /// The id was unused, and the caller now holds it.
    Won(Box<dyn Hold>),
    /// The caller now holds the id, after a holder whose outcome is unknown.
    Interrupted {
        /// The new claim.
        hold: Box<dyn Hold>,
        /// The trace that the first such holder left, or the last checkpoint.
        trace: Bytes,
    },
    /// A live holder has the id.
    Busy,
    /// The id has this record.
    Recorded(Bytes),
}

/// What [`Store::peek`] finds under an id that has not expired.
#[derive(Clone, PartialEq, Eq)]
pub enum Stored {
    /// A live holder's trace.
    Held(Bytes),
    /// The trace of a holder that has gone.
    Interrupted(Bytes),
    /// A record.
    Recorded(Bytes),
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Held(_) => "Held",
            Self::Interrupted(_) => "Interrupted",
            Self::Recorded(_) => "Recorded",
        })
    }
}

/// A won claim. It lasts, however long, until it is completed, released or abandoned, or it is dropped.
///
/// Dropping it has the effect of [`abandon`](Hold::abandon), perhaps a little later.
pub trait Hold: Any + Send {
    /// Replaces the claim with a record that lives for `ttl`. May be called again after an error.
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()>;

    /// Puts the id back as it was before the claim: unused, or with its earlier trace and expiry.
    fn release(&mut self) -> StoreFuture<'_, ()>;

    /// Frees the id and leaves the trace, so that the next claim is [`Claim::Interrupted`].
    fn abandon(&mut self) -> StoreFuture<'_, ()>;

    /// Replaces the claim's trace, and keeps the claim. [`Steps`](crate::Steps) need it.
    ///
    /// The new trace is as safe as the first before this returns. It fails with [`Error::ClaimLost`]
    /// if the id has another holder. The hold is never released afterwards.
    fn checkpoint(&mut self, trace: Bytes) -> StoreFuture<'_, ()> {
        let _ = trace;
        Box::pin(async { Err(Error::Unsupported("Hold::checkpoint")) })
    }

    /// Whether each call ends within a time limit by itself.
    #[doc(hidden)]
    fn keeps_time(&self) -> bool {
        false
    }

    /// On a SQL store, for a record that lives for `ttl`.
    #[doc(hidden)]
    fn receipt_writer(&self, _ttl: Duration) -> Option<ReceiptWriter> {
        None
    }

    /// Whether a receipt's statement has committed. If so, the claim has ended.
    #[doc(hidden)]
    fn has_receipt(&mut self) -> StoreFuture<'_, bool> {
        Box::pin(async { Ok(false) })
    }
}

impl Claim {
    pub(super) fn held(hold: impl Hold, earlier_trace: Option<Bytes>) -> Self {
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

/// The methods of a `Store` that passes every call on to another.
macro_rules! forward_store {
    (|$this:ident| $inner:expr) => {
        fn claim<'a>(
            &'a self,
            id: crate::store::id::RecordId,
            trace: &'a [u8],
            ttl: std::time::Duration,
        ) -> crate::store::contract::StoreFuture<'a, crate::store::contract::Claim> {
            let $this = self;
            $inner.claim(id, trace, ttl)
        }

        fn remove(
            &self,
            id: crate::store::id::RecordId,
        ) -> crate::store::contract::StoreFuture<'_, bool> {
            let $this = self;
            $inner.remove(id)
        }

        fn peek(
            &self,
            id: crate::store::id::RecordId,
        ) -> crate::store::contract::StoreFuture<'_, Option<crate::store::contract::Stored>> {
            let $this = self;
            $inner.peek(id)
        }

        fn describe(&self) -> String {
            let $this = self;
            $inner.describe()
        }

        fn open(&self) -> Result<(), crate::store::error::Error> {
            let $this = self;
            $inner.open()
        }

        fn traits(&self) -> crate::store::contract::Traits {
            let $this = self;
            $inner.traits()
        }

        fn transactions(&self) -> Option<&dyn std::any::Any> {
            let $this = self;
            $inner.transactions()
        }
    };
}
#[allow(unused_imports, reason = "only some features use it elsewhere")]
pub(super) use forward_store;

impl<S: Store + ?Sized> Store for Arc<S> {
    forward_store!(|this| **this);
}
