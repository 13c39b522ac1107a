//! Keeps an upload that stalls from holding a key or a connection.

use std::{
    cell::Cell,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use actix_web::{dev::Payload, error::PayloadError, web::Bytes};
use futures_util::{Stream, StreamExt};
use tokio::{sync::Notify, task::yield_now, time::timeout};

use super::reminder::Reminder;
use crate::operation::limit::LazyTimer;

/// actix has no limit of its own.
const STALL_LIMIT: Duration = Duration::from_secs(30);
/// For a reader that gives up without a last look at the body.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// What a body's reader is doing, for a `Tx` beside it.
#[derive(Default)]
pub(crate) struct Reading {
    /// How often the reader has found nothing.
    waits: Cell<u64>,
    progress: Notify,
    has_transaction: Cell<bool>,
}

impl Reading {
    /// Returns once nobody is waiting for the body. A later stall is broken off.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub(crate) async fn make_way_for_transaction(&self) {
        // actix polls a handler's extractors together, so one that waits looks again at each turn.
        while let seen = self.waits.get()
            && (yield_now().await, self.waits.get()).1 != seen
        {
            let _ = timeout(LOOK_AGAIN, self.progress.notified()).await;
        }
        self.has_transaction.set(true);
    }
}

/// A body that breaks off when it stalls.
pub(super) struct Watched {
    pub(super) payload: Payload,
    stall: LazyTimer,
    /// With this, only once there is a transaction.
    reading: Option<Rc<Reading>>,
    reader: WakeOnDrop,
    reminder: Option<Reminder>,
}

/// actix stops reading while a body's buffer is full, and does not notice when the body is dropped.
struct WakeOnDrop(Option<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

impl Watched {
    pub(super) fn new(payload: Payload, reading: Option<Rc<Reading>>) -> Self {
        Self {
            payload,
            stall: LazyTimer::default(),
            reading,
            reader: WakeOnDrop(None),
            reminder: None,
        }
    }
}

impl Stream for Watched {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.reminder = None;
        // The first reader is the connection's own task, which is usually about to pass on a chunk.
        let is_early = self.reader.0.is_none() && matches!(self.payload, Payload::H1 { .. });
        self.reader.0.get_or_insert_with(|| cx.waker().clone());
        let waker = if is_early { Waker::noop() } else { cx.waker() };
        if let Poll::Ready(item) = self.payload.poll_next_unpin(&mut Context::from_waker(waker)) {
            self.stall = LazyTimer::default();
            self.reader.0.take_if(|_| item.is_none());
            self.reading.iter().for_each(|reading| reading.progress.notify_one());
            return Poll::Ready(item);
        }
        self.reading.iter().for_each(|reading| reading.waits.update(|count| count + 1));
        if is_early {
            self.reminder = Some(Reminder::new(cx.waker().clone()));
            return Poll::Pending;
        }
        if self.reading.as_ref().is_some_and(|reading| !reading.has_transaction.get()) {
            return Poll::Pending;
        }
        ready!(self.stall.poll(STALL_LIMIT, cx));
        let stalled = io::Error::new(io::ErrorKind::TimedOut, "the upload stalled for 30 s");
        Poll::Ready(Some(Err(PayloadError::Io(stalled))))
    }
}
