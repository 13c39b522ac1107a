//! The time that one request spends waiting and in the store.

use std::{
    future::poll_fn,
    task::Poll,
    time::{Duration, Instant},
};

use super::limit::within_limit;
use crate::store::{Error, StoreFuture};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    pub(crate) waiting: Duration,
    pub(crate) in_store: Duration,
    /// If not, a call that is ready at once counts as no time, and costs no look at the clock.
    pub(crate) is_watched: bool,
}

impl Timing {
    /// Makes a store call, within its time limit, and counts its time.
    pub(crate) fn call<'a, T>(
        &mut self,
        limit: Duration,
        call: impl FnOnce() -> StoreFuture<'a, T>,
    ) -> impl Future<Output = Result<T, Error>> {
        let mut started = self.is_watched.then(Instant::now);
        let mut call = within_limit(limit, call());
        poll_fn(move |cx| {
            let poll = std::pin::Pin::new(&mut call).poll(cx);
            match (&poll, started) {
                (Poll::Pending, None) => started = Some(Instant::now()),
                (Poll::Ready(_), Some(started)) => self.in_store += started.elapsed(),
                _ => {}
            }
            poll
        })
    }
}
