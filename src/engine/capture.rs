//! Collects a response's body for its record, without ever withholding it from the client.

use std::{
    error::Error as StdError,
    future::poll_fn,
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use actix_web::{
    HttpResponse,
    body::{BodySize, BoxBody, MessageBody},
    dev::ResponseHead,
    http::{StatusCode, header::CONTENT_TYPE},
    web::{Bytes, BytesMut},
};
use tokio::time::timeout;

const COLLECT_TIME: Duration = Duration::from_secs(1);

/// Returns the body's bytes, or the reason why they are not kept.
pub(super) async fn capture(
    response: &mut HttpResponse,
    max_size: usize,
) -> Result<Bytes, &'static str> {
    match response.body().size() {
        BodySize::None => return Ok(Bytes::new()),
        BodySize::Sized(size) if size > max_size as u64 => return Err(TOO_LARGE),
        _ => {}
    }
    // actix lends no response's body, but a response can be taken apart.
    let (head, body) = mem::replace(response, HttpResponse::new(StatusCode::OK)).into_parts();
    let (body, captured) = match body.try_into_bytes() {
        Ok(bytes) => (bytes.clone().boxed(), Ok(bytes)),
        Err(body) if is_event_stream(head.head()) => (body, Err("is an event stream")),
        Err(body) => Box::pin(collect(body, max_size)).await,
    };
    *response = head.set_body(body);
    captured
}

const TOO_LARGE: &str = "is larger than `max_response_size`";
const TOO_SLOW: &str = "took more than a second to produce";

async fn collect(mut rest: BoxBody, max_size: usize) -> (BoxBody, Result<Bytes, &'static str>) {
    let (size, started) = (rest.size(), Instant::now());
    let (mut start, mut error) = (BytesMut::new(), None);
    let reason = loop {
        let Some(left) = COLLECT_TIME.checked_sub(started.elapsed()) else {
            break TOO_SLOW;
        };
        match timeout(left, poll_fn(|cx| rest.as_pin_mut().poll_next(cx))).await {
            Ok(Some(Ok(chunk))) => start.extend_from_slice(&chunk),
            Ok(Some(Err(cause))) => {
                error = Some(cause);
                break "broke off";
            }
            Ok(None) if matches!(size, BodySize::Sized(size) if size != start.len() as u64) => {
                error = Some("the body differs from its declared size".into());
                break "broke off";
            }
            Ok(None) => {
                let bytes = start.freeze();
                return (BoxBody::new(bytes.clone()), Ok(bytes));
            }
            Err(_) => break TOO_SLOW,
        }
        if start.len() > max_size {
            break TOO_LARGE;
        }
    };
    let resumed = Resumed { size, start: start.freeze(), has_flushed: false, error, rest };
    (BoxBody::new(resumed), Err(reason))
}

fn is_event_stream(head: &ResponseHead) -> bool {
    let start =
        head.headers().get(CONTENT_TYPE).and_then(|value| value.as_bytes().first_chunk::<17>());
    start.is_some_and(|start| start.eq_ignore_ascii_case(b"text/event-stream"))
}

/// A body of which the start, and perhaps an error, has already been taken.
struct Resumed {
    size: BodySize,
    start: Bytes,
    has_flushed: bool,
    error: Option<Box<dyn StdError>>,
    rest: BoxBody,
}

impl MessageBody for Resumed {
    type Error = Box<dyn StdError>;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(mem::take(&mut self.start))));
        }
        // On an error actix drops what it has buffered, so let it write that first.
        if !mem::replace(&mut self.has_flushed, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        match self.error.take() {
            Some(error) => Poll::Ready(Some(Err(error))),
            None => self.rest.as_pin_mut().poll_next(cx),
        }
    }
}
