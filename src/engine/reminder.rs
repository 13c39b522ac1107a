//! Asks for a poll that usually comes unasked.
//!
//! actix calls a service just before it passes on the body that came with the head, and then polls it
//! again. To wake the task for that poll would cost the connection a second, idle one.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::task::yield_now;

/// Wakes a task when the runtime has nothing else to do, or sooner, unless it is dropped before.
pub(super) struct Reminder {
    ticket: u64,
}

/// The thread's latest waiter, with its ticket.
#[derive(Default)]
struct Latest(Mutex<(u64, Option<Waker>)>);

thread_local!(static LATEST: Arc<Latest> = Arc::default());

impl Reminder {
    pub(super) fn new(waiter: Waker) -> Self {
        let latest = LATEST.with(Arc::clone);
        let mut slot = latest.0.lock();
        slot.0 += 1;
        let (ticket, earlier) = (slot.0, slot.1.replace(waiter));
        drop(slot);
        earlier.into_iter().for_each(Waker::wake);
        let _ = pin!(yield_now()).poll(&mut Context::from_waker(&latest.into()));
        Self { ticket }
    }
}

impl Drop for Reminder {
    fn drop(&mut self) {
        let _ = LATEST.try_with(|latest| {
            let (ticket, waiter) = &mut *latest.0.lock();
            waiter.take_if(|_| *ticket == self.ticket)
        });
    }
}

impl Wake for Latest {
    fn wake(self: Arc<Self>) {
        let waiter = self.0.lock().1.take();
        waiter.into_iter().for_each(Waker::wake);
    }
}
