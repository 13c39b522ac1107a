//! Lets a handler outlive its connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::LocalBoxFuture;
use tokio::runtime::Handle;

use crate::operation::shutdown::Running;

tokio::task_local! {
    static DETACHED: Running;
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
        // A worker that is going down has no runtime.
        if let Some(future) = self.future.take()
            && self.outlives_client
            && self.has_started
            && Handle::try_current().is_ok()
        {
            tokio::task::spawn_local(DETACHED.scope(Running::new(), future));
        }
    }
}

pub(super) fn has_client_gone() -> bool {
    DETACHED.try_with(|_| ()).is_ok()
}
