//! Waits for a poll that usually comes unasked.
//!
//! actix calls a service just before it passes on the body that came with the head, and then polls it
//! again. To ask for that poll would cost the connection a second, idle one.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::task::yield_now;

/// The thread's latest waiter, with its ticket. It is woken if it is still here when the runtime has
/// nothing else to do.
#[derive(Default)]
struct Reminder(Mutex<(u64, Option<Waker>)>);

thread_local!(static REMINDER: Arc<Reminder> = Arc::default());

impl Reminder {
    fn set(self: &Arc<Self>, waiter: Waker) -> u64 {
        let mut slot = self.0.lock();
        slot.0 += 1;
        let (ticket, earlier) = (slot.0, slot.1.replace(waiter));
        drop(slot);
        earlier.into_iter().for_each(Waker::wake);
        let _ = pin!(yield_now()).poll(&mut Context::from_waker(&Arc::clone(self).into()));
        ticket
    }

    fn cancel(&self, ticket: u64) {
        let (latest, waiter) = &mut *self.0.lock();
        waiter.take_if(|_| *latest == ticket);
    }
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        let waiter = self.0.lock().1.take();
        waiter.into_iter().for_each(Waker::wake);
    }
}

pub(super) fn next_poll() -> impl Future<Output = ()> {
    let mut ticket = None;
    poll_fn(move |cx| {
        if let Some(ticket) = ticket {
            REMINDER.with(|reminder| reminder.cancel(ticket));
            return Poll::Ready(());
        }
        ticket = Some(REMINDER.with(|reminder| reminder.set(cx.waker().clone())));
        Poll::Pending
    })
}
