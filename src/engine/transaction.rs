//! A handler's transaction, which the engine ends together with the claim.

use std::{any::Any, cell::Cell, time::Duration};

use crate::store::{Error, Hold, StoreFuture};

/// A claim, with the sealed record and the TTL that complete it.
pub(crate) type Completion<'a> = (&'a mut dyn Hold, &'a [u8], Duration);

/// Writes that have not taken effect yet. Dropping them rolls them back.
pub(crate) trait Transaction: Any {
    /// Commits the writes and the completion, or neither.
    fn commit<'a>(self: Box<Self>, completion: Option<Completion<'a>>) -> StoreFuture<'a, ()>;

    fn roll_back(self: Box<Self>) -> StoreFuture<'static, ()>;
}

#[derive(Default)]
pub(crate) struct TransactionSlot(Cell<State>);

#[derive(Default)]
enum State {
    #[default]
    Unused,
    /// With the handler, or ended.
    Out,
    Returned(Box<dyn Transaction>),
}

impl TransactionSlot {
    /// Takes the transaction, if any has begun. Fails while someone else has it.
    pub(crate) fn take(&self) -> Result<Option<Box<dyn Transaction>>, Error> {
        match self.0.replace(State::Out) {
            State::Unused => Ok(None),
            State::Returned(transaction) => Ok(Some(transaction)),
            State::Out => Err(Error::unavailable(
                "the request's transaction is still in use; drop it before taking it again or responding",
            )),
        }
    }

    /// Rolls back whatever is left.
    pub(super) fn close(&self) {
        self.0.set(State::Out);
    }

    pub(crate) fn put_back(&self, transaction: Option<Box<dyn Transaction>>) {
        self.0.set(transaction.map_or(State::Unused, State::Returned));
    }
}
