//! The thread that renews leases, ends dropped claims and sweeps, whatever handlers are doing.

use std::{
    io, mem,
    pin::pin,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::{
    StreamExt,
    future::{join, select},
    stream,
};
use parking_lot::Mutex;
use slab::Slab;
use tokio::{
    runtime,
    sync::mpsc,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::server::{Lease, LeaseServer, twice};
use crate::store::{error::Error, expiry::SweepInterval, id::RecordId};

const RENEWAL_BATCH: usize = 1000;
/// Further claims are left to lapse, and count as interrupted.
const BACKLOG: usize = 100_000;
const ENDINGS_AT_ONCE: usize = 1024;
const ENDING_TICK: Duration = Duration::from_millis(50);
/// A claim that timed out may reach the server after its release, so that is sent again for a while.
/// TCP resends the more slowly the longer a stall was.
const LATE_CLAIM_TIME: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));

/// What the server must still be told of a claim whose hold has gone.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Farewell {
    Release,
    Abandon,
}

impl Farewell {
    pub(super) async fn send(self, server: &impl LeaseServer, lease: &Lease) -> Result<(), Error> {
        match self {
            Self::Release => twice(server, 0, || server.release(lease)).await,
            Self::Abandon => twice(server, 0, || server.abandon(lease)).await,
        }
    }
}

pub(super) struct Keeper {
    shared: Arc<Shared>,
    /// Wakes the thread, and ends it when dropped.
    bell: mpsc::Sender<()>,
}

struct Shared {
    claims: Mutex<Claims>,
    sweep_interval: SweepInterval,
}

#[derive(Default)]
struct Claims {
    /// With whether the claim has seen a tick. Most end before their second.
    held: Slab<(Lease, bool)>,
    ending: HashMap<RecordId, Vec<Unsettled>>,
}

struct Unsettled {
    lease: Lease,
    farewell: Farewell,
    since: Instant,
    due: Instant,
    /// When the server first answered.
    answered: Option<Instant>,
}

impl Keeper {
    pub(super) fn start<S: LeaseServer>(server: Arc<S>, length: Duration) -> io::Result<Self> {
        let shared =
            Arc::new(Shared { claims: Mutex::default(), sweep_interval: SweepInterval::new() });
        let (bell, rings) = mpsc::channel(1);
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let state = Arc::clone(&shared);
        let work = async move {
            let upkeep = join(renew(&server, &state, length), sweep(&*server, &state));
            select(pin!(upkeep), pin!(settle(&*server, &state, rings))).await;
        };
        let thread = thread::Builder::new().name("idempotency-lease".to_owned());
        thread.spawn(move || runtime.block_on(work))?;
        Ok(Self { shared, bell })
    }

    /// Returns the lease's slot, and this process's earlier claims on the id that no handler ran for. They
    /// must be released first, or one whose lease has ended would look like an interruption.
    #[inline]
    pub(super) fn watch(&self, lease: Lease) -> (usize, Vec<Lease>) {
        self.note_ttl(lease.ttl);
        let mut claims = self.shared.claims.lock();
        let slot = claims.held.insert((lease, false));
        let earlier = claims.ending.get(&lease.id).into_iter().flatten();
        let unanswered = earlier.filter(|claim| claim.farewell == Farewell::Release);
        (slot, unanswered.map(|claim| claim.lease).collect())
    }

    pub(super) fn unwatch(&self, slot: usize, farewell: Option<Farewell>) {
        let mut claims = self.shared.claims.lock();
        let Some((lease, _)) = claims.held.try_remove(slot) else {
            return;
        };
        if let Some(farewell) = farewell.filter(|_| claims.ending.len() < BACKLOG) {
            let unsettled = Unsettled {
                lease,
                farewell,
                since: Instant::now(),
                due: Instant::now(),
                answered: None,
            };
            claims.ending.entry(lease.id).or_default().push(unsettled);
            let _ = self.bell.try_send(());
        }
    }

    pub(super) fn note_ttl(&self, ttl: Duration) {
        self.shared.sweep_interval.note_ttl(ttl);
    }
}

async fn renew(server: &Arc<impl LeaseServer>, shared: &Shared, length: Duration) {
    let mut ticks = interval(length / 5);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let due: Vec<Lease> = (shared.claims.lock().held.iter_mut())
            .filter_map(|(_, (lease, seen))| mem::replace(seen, true).then_some(*lease))
            .collect();
        // Not awaited, so that one frozen shard delays no other's next renewal.
        for batch in due.chunks(RENEWAL_BATCH) {
            let (server, batch) = (Arc::clone(server), batch.to_vec());
            tokio::spawn(async move {
                if let Err(error) = twice(&*server, 0, || server.renew(&batch)).await {
                    log::warn!("cannot renew leases: {error}");
                }
            });
        }
    }
}

/// Sends each farewell until the server has answered it, however long that takes.
async fn settle(server: &impl LeaseServer, shared: &Shared, mut rings: mpsc::Receiver<()>) {
    let mut is_closed = false;
    while !is_closed {
        let is_idle = shared.claims.lock().ending.is_empty();
        let pause = if is_idle { Duration::MAX } else { ENDING_TICK };
        is_closed = timeout(pause, rings.recv()).await == Ok(None);

        let now = Instant::now();
        let due: Vec<_> = (shared.claims.lock().ending.values().flatten())
            .filter_map(|claim| (claim.due <= now).then_some((claim.lease, claim.farewell)))
            .collect();
        let send = async |(lease, farewell): (Lease, Farewell)| {
            let has_answer = farewell.send(server, &lease).await.is_ok();
            shared.claims.lock().note_attempt(&lease, has_answer);
        };
        stream::iter(due).for_each_concurrent(ENDINGS_AT_ONCE, send).await;
    }
}

impl Claims {
    fn note_attempt(&mut self, lease: &Lease, has_answer: bool) {
        let (now, all) = (Instant::now(), self.ending.entry(lease.id).or_default());
        all.retain_mut(|claim| {
            if claim.lease.owner != lease.owner {
                return true;
            }
            claim.answered = has_answer.then(|| claim.answered.unwrap_or(now));
            let age = claim.answered.map_or(Duration::ZERO, |answered| now - answered);
            // Sooner than a late claim's lease could end.
            claim.due = now + ENDING_TICK + age.min(lease.length / 3);
            !has_answer
                || (claim.farewell == Farewell::Release
                    && age
                        < (now - claim.since)
                            .saturating_sub(age)
                            .clamp(LATE_CLAIM_TIME.0, LATE_CLAIM_TIME.1))
        });
        if all.is_empty() {
            self.ending.remove(&lease.id);
        }
    }
}

async fn sweep(server: &impl LeaseServer, shared: &Shared) {
    loop {
        let started = Instant::now();
        match twice(server, 0, || server.sweep()).await {
            Ok(true) => {
                sleep(started.elapsed()).await;
                continue;
            }
            Ok(false) => {}
            Err(error) => log::warn!("cannot delete expired records: {error}"),
        }
        while started.elapsed() < shared.sweep_interval.get() {
            sleep(Duration::from_secs(1)).await;
        }
    }
}
