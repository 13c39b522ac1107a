//! Reads a request's body for its fingerprint, and hands it on exactly as sent.

use std::{
    cell::RefCell,
    io, mem,
    rc::Rc,
    sync::{Arc, OnceLock},
    task::{Poll, ready},
    time::{Duration, Instant},
};

use actix_web::{
    Error, HttpMessage,
    dev::{Payload, ServiceRequest},
    error::{ErrorRequestTimeout, PayloadError},
    http::header::{ContentLength, Header},
    web::{Bytes, BytesMut},
};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::{timeout, timeout_at};

use super::{settings::Options, stall::Watched};
use crate::{
    fingerprint::{Fingerprint, Head, Streaming},
    record::Seal,
    version::Version,
};

const READ_AHEAD: usize = 1 << 20;
/// A form's reader stops at the last boundary, just short of the body's end.
const TAIL_SIZE: usize = 1 << 10;
const TAIL_TIME: Duration = Duration::from_millis(250);
/// How long a refusal waits for the next chunk, and for all of them.
const DISCARD_PAUSE: Duration = Duration::from_secs(1);
const DISCARD_TIME: Duration = Duration::from_secs(30);
/// How much more is read of a retry that is already too long to match.
const OVERRUN: u64 = 16 << 20;

/// The start of a body: all of it up to 1 MiB, else a little more than that.
pub(super) struct Start {
    bytes: Bytes,
    is_whole: bool,
}

impl Start {
    /// The same bytes, however the body was chunked.
    pub(super) fn first_mebibyte(&self) -> &[u8] {
        self.bytes.get(..READ_AHEAD).unwrap_or(&self.bytes)
    }
}

/// Reads ahead, and puts what it read back.
pub(super) async fn peek(request: &mut ServiceRequest) -> Result<Start, Error> {
    let mut body = Watched::new(request.take_payload(), None);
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

/// Reads the body of a retry for its fingerprint alone, and stops once it is longer than `limit`.
pub(super) async fn read_up_to(request: &mut ServiceRequest, limit: u64) -> Result<(), Error> {
    let (mut body, mut size) = (request.take_payload(), 0);
    while let Some(chunk) = body.next().await.transpose().map_err(upload_error)? {
        size += chunk.len() as u64;
        if size > limit {
            let ends_soon =
                ContentLength::parse(request).is_ok_and(|length| length.0 as u64 <= size + OVERRUN);
            skip(body, if ends_soon { DISCARD_TIME } else { DISCARD_PAUSE }, OVERRUN).await;
            break;
        }
    }
    Ok(())
}

/// Reads the body of a refused request, within limits. Closing on unread bytes would reset the
/// connection before the client has read the refusal.
pub(super) async fn discard(request: &mut ServiceRequest) {
    skip(request.take_payload(), DISCARD_TIME, u64::MAX).await;
}

async fn skip(mut body: Payload, most_time: Duration, most_bytes: u64) {
    let (started, mut size) = (Instant::now(), 0);
    while started.elapsed() < most_time
        && size < most_bytes
        && let Ok(Some(Ok(chunk))) = timeout(DISCARD_PAUSE, body.next()).await
    {
        size += chunk.len() as u64;
    }
}

pub(super) fn without_body(
    request: &ServiceRequest,
    options: &Options,
    seal: &Seal,
) -> Fingerprint {
    Head::new(Version::Two, seal.fingerprint_key(), request.head(), &options.fingerprint_headers)
        .without_body()
}

pub(super) enum Upload {
    Whole(Fingerprint),
    Streaming(Rc<RefCell<Tee>>),
}

impl Upload {
    pub(super) async fn read(
        request: &mut ServiceRequest,
        options: &Options,
        seal: &Seal,
        version: Version,
    ) -> Result<Self, Error> {
        if options.is_webhook() {
            return Ok(Self::Whole(without_body(request, options, seal)));
        }
        let Start { bytes, is_whole } = peek(request).await?;
        let head = Head::new(
            version,
            seal.fingerprint_key(),
            request.head(),
            &options.fingerprint_headers,
        );
        let hasher = match &options.fingerprint {
            _ if !is_whole => Some(head.with_stream(&bytes)),
            Some(reduce) => {
                return Ok(Self::Whole(head.with_custom(&reduce(request.request(), &bytes))));
            }
            None => return Ok(Self::Whole(head.with_whole(&bytes))),
        };
        let tee = Rc::new(RefCell::new(Tee {
            body: request.take_payload(),
            hasher,
            fingerprint: Arc::default(),
        }));
        request.set_payload(into_payload(reader(Rc::clone(&tee))));
        Ok(Self::Streaming(tee))
    }

    pub(super) fn is_whole(&self) -> bool {
        matches!(self, Self::Whole(_))
    }

    /// Set once the body has been read to its end.
    pub(super) fn shared_fingerprint(&self) -> Arc<OnceLock<Fingerprint>> {
        match self {
            Self::Whole(fingerprint) => Arc::new((*fingerprint).into()),
            Self::Streaming(tee) => Arc::clone(&tee.borrow().fingerprint),
        }
    }

    /// Known once the body has been read to its end.
    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        match self {
            Self::Whole(fingerprint) => Some(*fingerprint),
            Self::Streaming(tee) => tee.borrow().fingerprint.get().copied(),
        }
    }

    /// After the handler: whether the body was read to its end or nearly so.
    pub(super) async fn finish(&self) -> bool {
        // A handler that still has the body keeps all of it.
        if let Self::Streaming(tee) = self
            && Rc::strong_count(tee) == 1
        {
            Box::pin(read_tail(Rc::clone(tee))).await;
        }
        self.fingerprint().is_some()
    }
}

async fn read_tail(tee: Rc<RefCell<Tee>>) {
    let (mut body, mut size, deadline) = (reader(tee), 0, Instant::now() + TAIL_TIME);
    while size <= TAIL_SIZE
        && let Ok(Some(Ok(chunk))) = timeout_at(deadline.into(), body.next()).await
    {
        size += chunk.len();
    }
}

/// Hashes a body as it is read.
pub(super) struct Tee {
    body: Payload,
    /// `None` once the body has ended or broken.
    hasher: Option<Streaming>,
    fingerprint: Arc<OnceLock<Fingerprint>>,
}

fn reader(tee: Rc<RefCell<Tee>>) -> impl Stream<Item = Result<Bytes, PayloadError>> + Unpin {
    stream::poll_fn(move |cx| {
        let tee = &mut *tee.borrow_mut();
        let Some(hasher) = &mut tee.hasher else {
            return Poll::Ready(None);
        };
        let item = ready!(tee.body.poll_next_unpin(cx));
        match &item {
            Some(Ok(chunk)) => {
                hasher.update(chunk);
                hasher.early().inspect(|early| _ = tee.fingerprint.set(*early));
            }
            Some(Err(_)) => tee.hasher = None,
            None => {
                if let Some(hasher) = tee.hasher.take() {
                    tee.fingerprint.get_or_init(|| hasher.finish());
                }
            }
        }
        Poll::Ready(item)
    })
}

pub(super) fn into_payload(
    body: impl Stream<Item = Result<Bytes, PayloadError>> + 'static,
) -> Payload {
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
