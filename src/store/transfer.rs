//! Large records, which must neither flood the link to a store nor be given up while they move.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::error::Error;

/// A larger record travels apart from claims.
pub(crate) const LARGE: usize = 64 << 10;
/// For one store call, without the time that its bytes take.
pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(5);
/// A large record waits for its turn until none has got through for this long.
const STANDSTILL: Duration = Duration::from_secs(30);

const BYTES_IN_FLIGHT: usize = 8 << 20;
const SLOWEST_BYTES_PER_SECOND: f64 = 256.0 * 1024.0;

/// For the whole process. Writes and reads are apart, since a write may hold its room for long.
pub(crate) static WRITES: Budget = Budget::new();
pub(super) static READS: Budget = Budget::new();

pub(crate) struct Budget {
    bytes: Semaphore,
    successes: AtomicU64,
}

/// Frees its share of the budget when dropped.
#[derive(Default)]
pub(crate) struct Room(Option<(&'static Budget, SemaphorePermit<'static>)>);

impl Budget {
    const fn new() -> Self {
        Self { bytes: Semaphore::const_new(BYTES_IN_FLIGHT), successes: AtomicU64::new(0) }
    }

    pub(crate) async fn room_for(&'static self, size: usize) -> Result<Room, Error> {
        if size <= LARGE { Ok(Room(None)) } else { Box::pin(self.wait_for(size)).await }
    }

    async fn wait_for(&'static self, size: usize) -> Result<Room, Error> {
        let mut turn = pin!(self.bytes.acquire_many(size.min(BYTES_IN_FLIGHT) as u32));
        loop {
            let before = self.successes.load(Relaxed);
            match timeout(STANDSTILL, &mut turn).await {
                Ok(permit) => return Ok(Room(permit.ok().map(|permit| (self, permit)))),
                Err(_) if self.successes.load(Relaxed) == before => return Err(Error::TimedOut),
                Err(_) => {}
            }
        }
    }
}

impl Room {
    /// The record got through.
    pub(crate) fn succeed(&mut self) {
        if let Some((budget, _)) = self.0.take() {
            budget.successes.fetch_add(1, Relaxed);
        }
    }
}

/// The time that a call gets on top of its limit.
pub(crate) fn time_for(size: usize) -> Duration {
    if size <= LARGE {
        Duration::ZERO
    } else {
        Duration::from_secs_f64(size as f64 / SLOWEST_BYTES_PER_SECOND)
    }
}
