//! Reads a request's body for its fingerprint, and hands it on exactly as sent.

use std::{
    cell::RefCell,
    io, mem,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use actix_web::{
    Error, HttpMessage,
    dev::{Payload, ServiceRequest},
    error::{ErrorRequestTimeout, PayloadError},
    web::{Bytes, BytesMut},
};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::timeout;

use super::{Options, limit::LazyTimer};
use crate::fingerprint::{self, Fingerprint};

const READ_AHEAD: usize = 1 << 20;
/// actix has no limit of its own, and a stalled upload would hold its key for ever.
const STALL_LIMIT: Duration = Duration::from_secs(30);
/// A form's reader stops at the last boundary, just short of the body's end.
const TAIL_SIZE: usize = 1 << 10;
const TAIL_TIME: Duration = Duration::from_millis(250);
/// How long a refusal waits for the next chunk, and for all of them.
const DISCARD_PAUSE: Duration = Duration::from_secs(1);
const DISCARD_TIME: Duration = Duration::from_secs(30);

/// The start of a body: all of it up to 1 MiB, else a little more than that.
pub(super) struct Start {
    pub(super) bytes: Bytes,
    is_whole: bool,
}

/// Reads ahead, and puts what it read back.
pub(super) async fn peek(request: &mut ServiceRequest) -> Result<Start, Error> {
    let mut body = Watched::new(request.take_payload());
    // Most bodies come in one chunk, which is not copied.
    let (mut first, mut joined) = (Bytes::new(), BytesMut::new());
    while first.len() + joined.len() <= READ_AHEAD {
        match body.next().await.transpose().map_err(upload_error)? {
            Some(chunk) if first.is_empty() && joined.is_empty() => first = chunk,
            Some(chunk) => joined.extend([mem::take(&mut first), chunk]),
            None => break,
        }
    }
    let bytes = if joined.is_empty() { first } else { joined.freeze() };
    let is_whole = bytes.len() <= READ_AHEAD;
    request.set_payload(match body.payload {
        _ if bytes.is_empty() => Payload::None,
        Payload::H1 { mut payload } if is_whole => {
            payload.unread_data(bytes.clone());
            payload.into()
        }
        _ if is_whole => bytes.clone().into(),
        _ => into_payload(stream::iter([Ok(bytes.clone())]).chain(body)),
    });
    Ok(Start { bytes, is_whole })
}

/// Reads the body of a refused request, within limits. Closing on unread bytes would reset the
/// connection before the client has read the refusal.
pub(super) async fn discard(request: &mut ServiceRequest) {
    let (mut body, started) = (request.take_payload(), Instant::now());
    while started.elapsed() < DISCARD_TIME
        && matches!(timeout(DISCARD_PAUSE, body.next()).await, Ok(Some(Ok(_))))
    {}
}

pub(super) enum Upload {
    Whole(Fingerprint),
    Streaming(Rc<RefCell<Tee>>),
}

impl Upload {
    pub(super) async fn read(
        request: &mut ServiceRequest,
        options: &Options,
    ) -> Result<Self, Error> {
        let Start { bytes, is_whole } = peek(request).await?;
        if is_whole {
            return Ok(Self::Whole(match &options.fingerprint {
                Some(reduce) => {
                    fingerprint::of_custom(request.head(), &reduce(request.request(), &bytes))
                }
                None => fingerprint::of_whole(request.head(), &bytes),
            }));
        }
        let tee = Rc::new(RefCell::new(Tee {
            body: request.take_payload(),
            hasher: Some(fingerprint::Streaming::new(request.head())),
            fingerprint: None,
        }));
        request.set_payload(into_payload(reader(Rc::clone(&tee))));
        Ok(Self::Streaming(tee))
    }

    /// Known once the body has been read to its end.
    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        match self {
            Self::Whole(fingerprint) => Some(*fingerprint),
            Self::Streaming(tee) => tee.borrow().fingerprint,
        }
    }

    /// For a retry, whose body no handler needs.
    pub(super) async fn read_to_end(
        &self,
        request: &mut ServiceRequest,
    ) -> Result<Fingerprint, Error> {
        if let Self::Streaming(_) = self {
            let mut body = request.take_payload();
            while body.next().await.transpose().map_err(upload_error)?.is_some() {}
        }
        Ok(self.fingerprint().ok_or(PayloadError::Incomplete(None))?)
    }

    /// After the handler: the fingerprint, if the body was read to its end or nearly so.
    pub(super) async fn finish(&self) -> Option<Fingerprint> {
        // A handler that still has the body keeps all of it.
        if let Self::Streaming(tee) = self
            && Rc::strong_count(tee) == 1
        {
            let (mut body, mut size) = (reader(Rc::clone(tee)), 0);
            let read_tail = async move {
                while let Some(Ok(chunk)) = body.next().await {
                    size += chunk.len();
                    if size > TAIL_SIZE {
                        break;
                    }
                }
            };
            let _ = Box::pin(timeout(TAIL_TIME, read_tail)).await;
        }
        self.fingerprint()
    }
}

/// Hashes a body as it is read.
pub(super) struct Tee {
    body: Payload,
    /// `None` once the body has ended or broken.
    hasher: Option<fingerprint::Streaming>,
    fingerprint: Option<Fingerprint>,
}

fn reader(tee: Rc<RefCell<Tee>>) -> impl Stream<Item = Result<Bytes, PayloadError>> + Unpin {
    stream::poll_fn(move |cx| {
        let tee = &mut *tee.borrow_mut();
        let Some(hasher) = &mut tee.hasher else {
            return Poll::Ready(None);
        };
        let item = ready!(tee.body.poll_next_unpin(cx));
        match &item {
            Some(Ok(chunk)) => hasher.update(chunk),
            Some(Err(_)) => tee.hasher = None,
            None => tee.fingerprint = tee.hasher.take().map(fingerprint::Streaming::finish),
        }
        Poll::Ready(item)
    })
}

/// A body that breaks off when it stalls.
struct Watched {
    payload: Payload,
    stall: LazyTimer,
}

impl Watched {
    fn new(payload: Payload) -> Self {
        let stall = LazyTimer::default();
        Self { payload, stall }
    }
}

impl Stream for Watched {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Poll::Ready(item) = self.payload.poll_next_unpin(cx) {
            self.stall = LazyTimer::default();
            return Poll::Ready(item);
        }
        ready!(self.stall.poll(STALL_LIMIT, cx));
        let stalled = io::Error::new(io::ErrorKind::TimedOut, "the upload stalled for 30 s");
        Poll::Ready(Some(Err(PayloadError::Io(stalled))))
    }
}

fn into_payload(body: impl Stream<Item = Result<Bytes, PayloadError>> + 'static) -> Payload {
    body.boxed_local().into()
}

fn upload_error(error: PayloadError) -> Error {
    match error {
        PayloadError::Io(cause) if cause.kind() == io::ErrorKind::TimedOut => {
            ErrorRequestTimeout(cause)
        }
        other => other.into(),
    }
}
