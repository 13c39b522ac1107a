//! Lets a handler outlive its connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::LocalBoxFuture;
use tokio::runtime::Handle;
use tracing::{Instrument, Span};

tokio::task_local! {
    static DETACHED: ();
}

/// A future that is polled in place, and goes on as a task if it is dropped half-way, as it is
/// after a connection reset or by a timeout middleware.
pub struct Detachable<T: 'static> {
    future: Option<LocalBoxFuture<'static, T>>,
    outlives_client: bool,
    /// The span that it runs in, once it has started. Middleware may call the next service, refuse,
    /// and drop the future without polling it.
    span: Option<Span>,
}

impl<T> Detachable<T> {
    pub(crate) fn new(future: LocalBoxFuture<'static, T>, outlives_client: bool) -> Self {
        Self { future: Some(future), outlives_client, span: None }
    }
}

impl<T> Future for Detachable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out, so that a panic drops the future and leaves nothing to detach.
        let Some(mut future) = self.future.take() else {
            return Poll::Pending;
        };
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            self.future = Some(future);
            self.span.get_or_insert_with(Span::current);
        }
        poll
    }
}

impl<T> Drop for Detachable<T> {
    fn drop(&mut self) {
        // A worker that is going down has no runtime.
        if let Some(future) = self.future.take()
            && self.outlives_client
            && let Some(span) = self.span.take()
            && Handle::try_current().is_ok()
        {
            tokio::task::spawn_local(DETACHED.scope((), future.instrument(span)));
        }
    }
}

pub(super) fn has_client_gone() -> bool {
    DETACHED.try_with(|_| ()).is_ok()
}
