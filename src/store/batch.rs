//! Sends the commands of a worker's concurrent requests together. A round trip, a sync or a
//! change of threads costs more than one key's work.

use std::{
    mem,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::{sync::oneshot, task::yield_now};

use super::error::Error;

const MAX_LENGTH: usize = 64;
/// After this many commands in a row without company, a thread counts as quiet.
const QUIET_AFTER: u8 = 4;
const GATHERING_LIMIT: Duration = Duration::from_micros(500);

pub(super) type ReplyTo<R> = oneshot::Sender<Result<R, Error>>;

pub(super) struct Batches<C: Send, R: Send>(ThreadLocal<Mutex<OnThread<C, R>>>);

struct OnThread<C, R> {
    /// The task that will send it owns it.
    open: Weak<Mutex<Queue<C, R>>>,
    traffic: Traffic,
}

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    /// With the number of commands in a row that have had no company.
    Busy(u8),
    Quiet,
    /// A command is on its way without a batch.
    Sending,
}

/// Empty once it has been closed.
struct Queue<C, R> {
    commands: Vec<C>,
    callers: Vec<ReplyTo<R>>,
}

/// While it lives, the thread does not count as quiet.
pub(super) struct Alone<'a, C, R>(&'a Mutex<OnThread<C, R>>);

impl<C, R> Drop for Alone<'_, C, R> {
    fn drop(&mut self) {
        let mut thread = self.0.lock();
        if thread.traffic == Traffic::Sending {
            thread.traffic = Traffic::Quiet;
        }
    }
}

pub(super) struct Batch<C, R>(Arc<Mutex<Queue<C, R>>>);

pub(super) struct Callers<R>(Vec<ReplyTo<R>>);

impl<C: Send, R: Send> Batches<C, R> {
    pub(super) fn new() -> Self {
        Self(ThreadLocal::new())
    }

    /// On a quiet thread a batch would be of one, and its task only a detour.
    pub(super) fn if_quiet(&self) -> Option<Alone<'_, C, R>> {
        let slot = self.on_thread();
        let mut thread = slot.lock();
        (thread.traffic == Traffic::Quiet).then(|| {
            thread.traffic = Traffic::Sending;
            Alone(slot)
        })
    }

    /// Joins the open batch, or starts one whose task `send` makes. That task runs after those
    /// that are ready now, which may join it.
    #[inline(always)]
    pub(super) fn run<F, S>(
        &self,
        command: C,
        is_alone: bool,
        send: S,
    ) -> impl Future<Output = Result<R, Error>> + use<C, R, F, S>
    where
        S: FnOnce(Batch<C, R>) -> F,
        F: Future<Output = ()> + Send + 'static,
    {
        let (caller, reply) = oneshot::channel();
        let mut thread = self.on_thread().lock();
        if let Some(queue) = thread.open.upgrade().filter(|_| !is_alone)
            && let mut queue = queue.lock()
            && (1..MAX_LENGTH).contains(&queue.commands.len())
        {
            queue.push(command, caller);
            thread.traffic = Traffic::Busy(0);
        } else {
            let room = if is_alone { 1 } else { MAX_LENGTH / 2 };
            let mut queue =
                Queue { commands: Vec::with_capacity(room), callers: Vec::with_capacity(room) };
            queue.push(command, caller);
            let queue = Arc::new(Mutex::new(queue));
            if !is_alone {
                thread.open = Arc::downgrade(&queue);
                thread.traffic = match thread.traffic {
                    Traffic::Sending => Traffic::Busy(0),
                    Traffic::Busy(loners) if loners + 1 < QUIET_AFTER => Traffic::Busy(loners + 1),
                    _ => Traffic::Quiet,
                };
            }
            tokio::spawn(send(Batch(queue)));
        }
        reply.map(|reply| reply.map_err(Error::unavailable)?)
    }

    fn on_thread(&self) -> &Mutex<OnThread<C, R>> {
        self.0.get_or(|| Mutex::new(OnThread { open: Weak::new(), traffic: Traffic::Busy(0) }))
    }
}

impl<C, R> Queue<C, R> {
    #[inline(always)]
    fn push(&mut self, command: C, caller: ReplyTo<R>) {
        self.commands.push(command);
        self.callers.push(caller);
    }
}

impl<C, R> Batch<C, R> {
    /// Lets the worker look at its sockets again, for as long as that brings more commands.
    pub(super) async fn gather(&self) {
        let (started, mut seen) = (Instant::now(), 0);
        while let length @ ..MAX_LENGTH = self.length()
            && mem::replace(&mut seen, length) < length
            && started.elapsed() < GATHERING_LIMIT
        {
            yield_now().await;
        }
    }

    fn length(&self) -> usize {
        self.0.lock().commands.len()
    }

    pub(super) fn close(self) -> (Vec<C>, Callers<R>) {
        let Queue { commands, callers } = &mut *self.0.lock();
        still_wanted(mem::take(commands), mem::take(callers))
    }
}

/// Leaves out the commands whose callers have stopped waiting.
pub(super) fn still_wanted<C, R>(
    mut commands: Vec<C>,
    mut callers: Vec<ReplyTo<R>>,
) -> (Vec<C>, Callers<R>) {
    while let Some(index) = callers.iter().rposition(ReplyTo::is_closed) {
        drop((commands.remove(index), callers.remove(index)));
    }
    (commands, Callers(callers))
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
