//! Getting a claim, and ending it.

use std::{
    iter,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::{
    Outcome, Settings, detach,
    holders::{Holder, Waiter},
    within_limit,
};
use crate::store::{Claim, Error, Hold, RecordId};

/// For a holder in another process.
const POLLS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(2))
    .with_max_delay(Duration::from_millis(50))
    .with_jitter()
    .without_max_times();

const RECORD_RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();
const RECORD_RETRY_TIME: Duration = Duration::from_secs(60);

/// Asks again after a first `Busy`, until the answer changes or the wait runs out.
pub(super) async fn wait_for_turn(
    settings: &Settings,
    id: RecordId,
    trace: &[u8],
    ttl: Duration,
    outcome: &mut Outcome,
) -> Result<Claim, Error> {
    let (started, options) = (Instant::now(), &settings.options);
    // The first look is at once: a holder in this process may just have left.
    let mut polls = iter::once(Duration::ZERO).chain(POLLS.build());
    loop {
        let left = options.wait.saturating_sub(started.elapsed());
        if left.is_zero() {
            return Ok(Claim::Busy);
        }
        let (paused, mut waiter) = (Instant::now(), Waiter::new(id));
        let delay = if waiter.has_holder { None } else { polls.next() };
        if delay != Some(Duration::ZERO) {
            let _ = timeout(delay.unwrap_or(left).min(left), waiter.woken()).await;
        }
        outcome.wait_time += paused.elapsed();
        if detach::has_client_gone() {
            return Ok(Claim::Busy);
        }
        match outcome.timed(|| settings.store.claim(id, trace, ttl)).await? {
            Claim::Busy => {}
            claim => return Ok(claim),
        }
    }
}

/// A won claim. Dropped, it leaves its trace.
pub(super) struct Claimed {
    pub(super) hold: Box<dyn Hold>,
    /// Declared last, so that waiters wake after the hold has ended.
    holder: Holder,
}

impl Claimed {
    pub(super) fn new(id: RecordId, hold: Box<dyn Hold>) -> Self {
        let holder = Holder::new(id);
        Self { hold, holder }
    }

    pub(super) fn id(&self) -> RecordId {
        self.holder.0
    }

    pub(super) async fn release(&mut self, outcome: &mut Outcome) {
        if let Err(error) = outcome.timed(|| self.hold.release()).await {
            log::warn!("cannot release record {}: {error}", self.id());
        }
    }

    pub(super) async fn abandon(&mut self, outcome: &mut Outcome) {
        if let Err(error) = outcome.timed(|| self.hold.abandon()).await {
            log::warn!("cannot mark record {} as interrupted: {error}", self.id());
        }
    }

    /// After `error`, keeps the claim and goes on trying to complete it, for a bounded time.
    pub(super) async fn keep_trying(mut self, record: Bytes, ttl: Duration, mut error: Error) {
        let (id, started) = (self.id(), Instant::now());
        log::warn!("the handler of record {id} has run, but the store did not take it: {error}");
        for delay in RECORD_RETRIES.build() {
            if matches!(error, Error::ClaimLost) || started.elapsed() > RECORD_RETRY_TIME {
                break;
            }
            sleep(delay).await;
            match within_limit(self.hold.complete(record.clone(), ttl)).await {
                Ok(()) => return log::info!("record {id} is stored now"),
                Err(next) => error = next,
            }
        }
        log::error!("giving up on record {id}, whose handler has run: {error}");
    }
}
