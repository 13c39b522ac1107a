//! Lets a handler outlive its connection.

use std::{
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
};

use futures_util::future::LocalBoxFuture;
use tokio::{runtime::Handle, sync::watch};

/// Each detached task holds a receiver.
static TASKS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

tokio::task_local! {
    static DETACHED: watch::Receiver<()>;
}

/// A future that is polled in place, and goes on as a task if it is dropped half-way, as it is
/// after a connection reset or by a timeout middleware.
pub struct Detachable<T: 'static> {
    future: Option<LocalBoxFuture<'static, T>>,
    outlives_client: bool,
    /// Middleware may call the next service, refuse, and drop the future without polling it.
    has_started: bool,
}

impl<T> Detachable<T> {
    pub(crate) fn new(future: LocalBoxFuture<'static, T>, outlives_client: bool) -> Self {
        Self { future: Some(future), outlives_client, has_started: false }
    }
}

impl<T> Future for Detachable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out, so that a panic drops the future and leaves nothing to detach.
        let Some(mut future) = self.future.take() else {
            return Poll::Pending;
        };
        self.has_started = true;
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            self.future = Some(future);
        }
        poll
    }
}

impl<T> Drop for Detachable<T> {
    fn drop(&mut self) {
        if let Some(future) =
            self.future.take().filter(|_| self.outlives_client && self.has_started)
        {
            spawn(future);
        }
    }
}

/// Runs `future` on this worker, unless the worker is going down.
pub(super) fn spawn(future: impl Future + 'static) {
    if Handle::try_current().is_ok() {
        tokio::task::spawn_local(DETACHED.scope(TASKS.subscribe(), future));
    }
}

pub(super) fn has_client_gone() -> bool {
    DETACHED.try_with(|_| ()).is_ok()
}

/// Waits until this process has no detached task.
pub(crate) async fn drain() {
    TASKS.closed().await;
}
