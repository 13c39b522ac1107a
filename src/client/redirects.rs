//! Notices that reqwest followed a redirect, which it does not tell.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use reqwest::{Request, Response, Url};
use reqwest_middleware::{Error, Result};

pub(super) struct Redirects {
    url: Url,
    /// reqwest keeps the body for a redirect until the answer comes, or until it follows one with a
    /// GET. That shows even a redirect to the same URL.
    body: Option<Weak<[u8]>>,
    pub(super) were_followed: bool,
}

impl Redirects {
    pub(super) fn of(request: &mut Request) -> Self {
        let bytes =
            request.body().and_then(|body| body.as_bytes()).filter(|bytes| !bytes.is_empty());
        let shared = bytes.map(Arc::<[u8]>::from);
        let body = shared.as_ref().map(Arc::downgrade);
        if let Some(shared) = shared {
            *request.body_mut() = Some(Bytes::from_owner(shared).into());
        }
        let mut url = request.url().clone();
        url.set_fragment(None);
        Self { url, body, were_followed: false }
    }

    pub(super) async fn watch(
        &mut self,
        sending: impl Future<Output = Result<Response>>,
    ) -> Result<Response> {
        let mut sending = pin!(sending);
        let result = poll_fn(|cx| {
            let poll = sending.as_mut().poll(cx);
            self.were_followed |= poll.is_pending()
                && self.body.as_ref().is_some_and(|body| body.strong_count() == 0);
            poll
        })
        .await;
        let last = result.as_ref().map_or_else(Error::url, |response| Some(response.url()));
        self.were_followed |=
            last.is_some_and(|last| last.as_str().split('#').next() != Some(self.url.as_str()));
        result
    }
}
