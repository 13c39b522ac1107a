//! The thread that renews leases, ends dropped claims and sweeps, whatever handlers are doing.

use std::{
    io, mem,
    pin::pin,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::future::{join, select};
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
        for batch in due.chunks(RENEWAL_BATCH) {
            if let Err(error) = twice(|| server.renew(batch)).await {
                log::warn!("cannot renew the leases of {} claims: {error}", batch.len());
            }
        }
    }
}

/// An ending that finds no claim is sent again, since a claim that timed out may reach the server
/// late. Each is tried for two leases.
async fn end(server: &impl Server, mut queue: mpsc::Receiver<(Lease, Ending)>, length: Duration) {
    let (mut pending, mut arrived) = (Vec::new(), Vec::new());
    loop {
        let is_closed = match timeout(ENDING_RETRY, queue.recv_many(&mut arrived, BACKLOG)).await {
            Ok(count) => count == 0,
            Err(_) => false,
        };
        let now = Instant::now();
        pending.retain(|(_, _, since, _)| now - *since < 2 * length);
        pending.extend(arrived.drain(..).map(|(lease, ending)| (lease, ending, now, 0)));
        pending.truncate(BACKLOG);

        let mut is_up = true;
        for (lease, ending, since, misses) in mem::take(&mut pending) {
            // Each miss doubles the time until the next try.
            let is_due = since.elapsed() >= ENDING_RETRY * (2u32.saturating_pow(misses) - 1);
            let mut missed = false;
            if is_up && is_due {
                match twice(|| server.end(&lease, ending)).await {
                    Ok(found) if found || ending == Ending::Abandon => continue,
                    Ok(_) => missed = true,
                    Err(_) => is_up = false,
                }
            }
            pending.push((lease, ending, since, misses + u32::from(missed)));
        }
        if is_closed {
            return;
        }
        if !is_up {
            sleep(ENDING_RETRY).await;
        }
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
