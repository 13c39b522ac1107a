//! Asks the store for an id, and waits while someone else has it.

use std::{
    iter,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::timeout;

use super::{holders::Waiter, timing::Timing};
use crate::store::{Claim, Error, RecordId, Store};

/// For a holder in another process.
const POLLS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(2))
    .with_max_delay(Duration::from_millis(50))
    .with_jitter()
    .without_max_times();

pub(crate) struct Claimant<'a> {
    pub(crate) store: &'a dyn Store,
    /// For one call.
    pub(crate) limit: Duration,
    pub(crate) id: RecordId,
    pub(crate) trace: &'a [u8],
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
    /// Ends the wait early.
    pub(crate) has_given_up: fn() -> bool,
}

impl Claimant<'_> {
    /// Gives `Busy` only once the wait has run out.
    pub(crate) async fn claim(&self, timing: &mut Timing) -> Result<Claim, Error> {
        match self.ask(timing).await {
            Ok(Claim::Busy) => Box::pin(self.wait_for_turn(timing)).await,
            answer => answer,
        }
    }

    fn ask(&self, timing: &mut Timing) -> impl Future<Output = Result<Claim, Error>> {
        timing.call(self.limit, || self.store.claim(self.id, self.trace, self.ttl))
    }

    async fn wait_for_turn(&self, timing: &mut Timing) -> Result<Claim, Error> {
        let (started, waiter) = (Instant::now(), Waiter::new());
        // The first look is at once: a holder in this process may just have left.
        let mut polls = iter::once(Duration::ZERO).chain(POLLS.build());
        loop {
            let left = self.wait.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Ok(Claim::Busy);
            }
            let (paused, (bell, is_held_here)) = (Instant::now(), waiter.listen(&self.id));
            let delay = if is_held_here { None } else { polls.next() };
            if delay != Some(Duration::ZERO) {
                let _ = timeout(delay.unwrap_or(left).min(left), bell).await;
            }
            timing.waiting += paused.elapsed();
            if (self.has_given_up)() {
                return Ok(Claim::Busy);
            }
            match self.ask(timing).await? {
                Claim::Busy => {}
                claim => return Ok(claim),
            }
        }
    }
}
