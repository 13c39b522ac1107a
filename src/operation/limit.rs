//! Time limits that cost nothing for what is ready at once.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Sleep, sleep};

use crate::store::{Error, StoreFuture};

/// A timer that starts when it is first polled.
#[derive(Default)]
pub(crate) struct LazyTimer(Option<Pin<Box<Sleep>>>);

impl LazyTimer {
    pub(crate) fn poll(&mut self, limit: Duration, cx: &mut Context<'_>) -> Poll<()> {
        let timer = self.0.get_or_insert_with(|| Box::pin(sleep(limit)));
        timer.as_mut().poll(cx)
    }
}

pub(crate) fn within_limit<T>(
    limit: Duration,
    mut call: StoreFuture<'_, T>,
) -> impl Future<Output = Result<T, Error>> + Unpin {
    let mut timer = LazyTimer::default();
    poll_fn(move |cx| match call.as_mut().poll(cx) {
        Poll::Pending if limit < Duration::MAX => {
            timer.poll(limit, cx).map(|()| Err(Error::TimedOut))
        }
        other => other,
    })
}
