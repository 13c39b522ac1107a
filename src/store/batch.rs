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

pub(super) type Queued<C, R> = (C, oneshot::Sender<Result<R, Error>>);
/// Empty once it has been closed.
type Queue<C, R> = Mutex<Vec<Queued<C, R>>>;

/// Each thread's open batch. The task that will send it owns it.
pub(super) struct Batches<C: Send, R: Send>(ThreadLocal<Mutex<Weak<Queue<C, R>>>>);

pub(super) struct Batch<C, R>(Arc<Queue<C, R>>);

pub(super) struct Callers<R>(Vec<oneshot::Sender<Result<R, Error>>>);

impl<C: Send, R: Send> Batches<C, R> {
    pub(super) fn new() -> Self {
        Self(ThreadLocal::new())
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
            let mut open = self.0.get_or_default().lock();
            if let Some(queue) = open.upgrade().filter(|_| !is_alone)
                && let mut queue = queue.lock()
                && (1..MAX_LENGTH).contains(&queue.len())
            {
                queue.push((command, sender));
            } else {
                let queue = Arc::new(Mutex::new(vec![(command, sender)]));
                if !is_alone {
                    *open = Arc::downgrade(&queue);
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
