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
    future::{join, join_all, ready, select},
    stream,
};
use parking_lot::Mutex;
use tokio::{
    runtime,
    sync::mpsc,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::{Ending, Lease, Server, twice};
use crate::store::expiry::SweepInterval;

const RENEWAL_BATCH: usize = 1000;
/// Endings past this many are not sent: their claims lapse, and count as interrupted.
const BACKLOG: usize = 10_000;
const ENDINGS_AT_ONCE: usize = 2;
const ENDING_RETRY: Duration = Duration::from_millis(250);

pub(super) struct Keeper {
    shared: Arc<Shared>,
    endings: mpsc::Sender<(Lease, Ending)>,
}

struct Shared {
    /// By owner, with whether the claim has seen a tick. Most end before their second.
    held: Mutex<HashMap<u128, (Lease, bool)>>,
    sweep_interval: SweepInterval,
}

impl Keeper {
    /// The thread ends when the keeper is dropped.
    pub(super) fn start<S: Server>(server: Arc<S>, length: Duration) -> io::Result<Self> {
        let shared =
            Arc::new(Shared { held: Mutex::default(), sweep_interval: SweepInterval::new() });
        let (endings, queue) = mpsc::channel(BACKLOG);
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let state = Arc::clone(&shared);
        let work = async move {
            let server = server.for_keeper();
            let upkeep = join(renew(&server, &state, length), sweep(&server, &state));
            select(pin!(upkeep), pin!(end(&server, queue, length))).await;
        };
        let thread = thread::Builder::new().name("idempotency-lease".to_owned());
        thread.spawn(move || runtime.block_on(work))?;
        Ok(Self { shared, endings })
    }

    pub(super) fn watch(&self, lease: Lease) {
        self.note_ttl(Duration::from_millis(lease.ttl_ms));
        let owner = u128::from_ne_bytes(lease.owner);
        self.shared.held.lock().insert(owner, (lease, false));
    }

    pub(super) fn unwatch(&self, lease: Lease, ending: Option<Ending>) {
        let owner = u128::from_ne_bytes(lease.owner);
        self.shared.held.lock().remove(&owner);
        if let Some(ending) = ending {
            let _ = self.endings.try_send((lease, ending));
        }
    }

    pub(super) fn note_ttl(&self, ttl: Duration) {
        self.shared.sweep_interval.note_ttl(ttl);
    }
}

async fn renew(server: &impl Server, shared: &Shared, length: Duration) {
    let mut ticks = interval(length / 5);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let due: Vec<Lease> = (shared.held.lock().values_mut())
            .filter_map(|(lease, seen)| mem::replace(seen, true).then_some(*lease))
            .collect();
        // Side by side, so that one hung cluster node costs one time limit.
        let batches = due.chunks(RENEWAL_BATCH).map(|batch| twice(|| server.renew(batch)));
        if let Some(error) = join_all(batches).await.into_iter().find_map(Result::err) {
            log::warn!("cannot renew leases: {error}");
        }
    }
}

struct Pending {
    lease: Lease,
    ending: Ending,
    since: Instant,
    /// When to try next, counted from `since`. It doubles.
    due: Duration,
}

/// Tries each ending for two leases. A release that finds no claim is sent again, since a claim
/// that timed out may reach the server late.
async fn end(server: &impl Server, mut queue: mpsc::Receiver<(Lease, Ending)>, length: Duration) {
    let (mut pending, mut arrived) = (Vec::new(), Vec::new());
    let mut is_closed = false;
    while !is_closed {
        is_closed = timeout(ENDING_RETRY, queue.recv_many(&mut arrived, BACKLOG)).await == Ok(0);
        let (since, due) = (Instant::now(), Duration::ZERO);
        pending.extend(arrived.drain(..).map(|(lease, ending)| Pending {
            lease,
            ending,
            since,
            due,
        }));
        pending.truncate(BACKLOG);

        let attempt = async |mut item: Pending| {
            let age = item.since.elapsed();
            if age > 2 * length {
                return None;
            }
            if age >= item.due {
                match twice(|| server.end(&item.lease, item.ending)).await {
                    Ok(found) if found || item.ending == Ending::Abandon => return None,
                    _ => item.due = 2 * age + ENDING_RETRY,
                }
            }
            Some(item)
        };
        // Not one by one, so that a key which keeps failing does not hold up the others.
        let attempts = stream::iter(pending).map(attempt).buffer_unordered(ENDINGS_AT_ONCE);
        pending = attempts.filter_map(ready).collect().await;
    }
}

async fn sweep(server: &impl Server, shared: &Shared) {
    loop {
        let started = Instant::now();
        match server.sweep().await {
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
