//! Sends the commands of a worker's concurrent requests together. A round trip, a sync or a
//! change of threads costs more than one key's work.

use std::{
    mem,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::sync::oneshot;

use super::error::Error;

const MAX_LENGTH: usize = 64;
const QUIET: u8 = 4;
/// In place of a count, while a command is on its way without a batch.
const SENDING: u8 = u8::MAX;

pub(super) type Queued<C, R> = (C, oneshot::Sender<Result<R, Error>>);
/// Empty once it has been closed.
type Queue<C, R> = Mutex<Vec<Queued<C, R>>>;

pub(super) struct Batches<C: Send, R: Send>(ThreadLocal<Mutex<OnThread<C, R>>>);

struct OnThread<C, R> {
    /// The task that will send it owns it.
    open: Weak<Queue<C, R>>,
    /// How many commands in a row have had no company.
    loners: u8,
}

impl<C, R> Default for OnThread<C, R> {
    fn default() -> Self {
        Self { open: Weak::new(), loners: 0 }
    }
}

/// While it lives, the thread does not count as quiet.
pub(super) struct Alone<'a, C, R>(&'a Mutex<OnThread<C, R>>);

impl<C, R> Drop for Alone<'_, C, R> {
    fn drop(&mut self) {
        let mut thread = self.0.lock();
        if thread.loners == SENDING {
            thread.loners = QUIET;
        }
    }
}

pub(super) struct Batch<C, R>(Arc<Queue<C, R>>);

pub(super) struct Callers<R>(Vec<oneshot::Sender<Result<R, Error>>>);

impl<C: Send, R: Send> Batches<C, R> {
    pub(super) fn new() -> Self {
        Self(ThreadLocal::new())
    }

    /// On a quiet thread a batch would be of one, and its task only a detour.
    pub(super) fn if_quiet(&self) -> Option<Alone<'_, C, R>> {
        let slot = self.0.get_or_default();
        let mut thread = slot.lock();
        (thread.loners == QUIET).then(|| {
            thread.loners = SENDING;
            Alone(slot)
        })
    }

    /// Joins the open batch, or starts one whose task `send` makes. That task runs after those
    /// that are ready now, which may join it.
    pub(super) async fn run<F>(
        &self,
        command: C,
        is_alone: bool,
        send: impl FnOnce(Batch<C, R>) -> F,
    ) -> Result<R, Error>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        {
            let mut thread = self.0.get_or_default().lock();
            if let Some(queue) = thread.open.upgrade().filter(|_| !is_alone)
                && let mut queue = queue.lock()
                && (1..MAX_LENGTH).contains(&queue.len())
            {
                queue.push((command, sender));
                thread.loners = 0;
            } else {
                let queue = Arc::new(Mutex::new(vec![(command, sender)]));
                if !is_alone {
                    thread.open = Arc::downgrade(&queue);
                    thread.loners =
                        if thread.loners == SENDING { 0 } else { QUIET.min(thread.loners + 1) };
                }
                tokio::spawn(send(Batch(queue)));
            }
        }
        receiver.await.map_err(Error::unavailable)?
    }
}

impl<C, R> Batch<C, R> {
    pub(super) fn close(self) -> (Vec<C>, Callers<R>) {
        still_wanted(mem::take(&mut *self.0.lock()))
    }
}

/// Leaves out the commands whose callers have stopped waiting.
pub(super) fn still_wanted<C, R>(queue: Vec<Queued<C, R>>) -> (Vec<C>, Callers<R>) {
    let (commands, senders) = queue.into_iter().filter(|(_, sender)| !sender.is_closed()).unzip();
    (commands, Callers(senders))
}

impl<R> Callers<R> {
    /// Takes a reply for each command, in order.
    pub(super) fn answer(self, replies: Result<Vec<R>, Error>) {
        let senders = self.0.into_iter();
        match replies {
            Ok(replies) => senders.zip(replies).for_each(|(to, reply)| drop(to.send(Ok(reply)))),
            Err(error) => {
                senders.for_each(|to| drop(to.send(Err(Error::unavailable(error.to_string())))))
            }
        }
    }
}
