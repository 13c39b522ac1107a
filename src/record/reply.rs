//! A response as it is stored, and how it becomes a response again.

use actix_web::{
    HttpResponse,
    body::MessageBody,
    dev::ResponseHead,
    http::{
        StatusCode,
        header::{self, HeaderName, HeaderValue},
    },
    web::Bytes,
};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::store::Error;

/// `Idempotency-Replayed`, set to `true` on a replay. Browsers need it among the CORS exposed
/// headers.
pub const IDEMPOTENCY_REPLAYED: HeaderName = HeaderName::from_static("idempotency-replayed");

/// `Idempotent-Replayed`, Stripe's spelling of [`IDEMPOTENCY_REPLAYED`]. A replay has both.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply<'a> {
    Kept(#[serde(borrow)] Kept<'a>),
    NotKept {
        status: u16,
        #[serde(borrow, with = "serde_bytes")]
        location: Option<&'a [u8]>,
    },
    /// The caller was not known in time, so nothing may be told.
    Done,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Kept<'a> {
    status: u16,
    /// Whether the first request had an `Accept-Encoding`.
    pub(crate) was_negotiated: bool,
    #[serde(borrow)]
    headers: SmallVec<[(&'a str, &'a serde_bytes::Bytes); 4]>,
    #[serde(with = "serde_bytes")]
    body: &'a [u8],
}

/// What of a response is stored.
#[derive(Clone, Default)]
pub(crate) struct ReplyRules {
    pub(crate) omitted: Vec<HeaderName>,
    /// For a webhook, whose later deliveries prove nothing.
    pub(crate) is_status_only: bool,
}

impl ReplyRules {
    fn keeps(&self, name: &HeaderName) -> bool {
        !self.is_status_only && !self.omitted.contains(name)
    }

    #[inline]
    pub(crate) fn kept<'a>(
        &self,
        was_negotiated: bool,
        response: &'a ResponseHead,
        body: &'a [u8],
    ) -> Reply<'a> {
        let all = response.headers();
        let connection = all.get_all(header::CONNECTION).as_slice();
        let replayable =
            all.iter().filter(|(name, _)| is_replayable(name, connection) && self.keeps(name));
        let headers =
            replayable.map(|(name, value)| (name.as_str(), value.as_bytes().into())).collect();
        let body = if self.is_status_only { &[] } else { body };
        Reply::Kept(Kept { status: response.status.as_u16(), was_negotiated, headers, body })
    }

    pub(crate) fn not_kept<'a>(&self, response: &'a ResponseHead) -> Reply<'a> {
        let location =
            response.headers().get(header::LOCATION).filter(|_| self.keeps(&header::LOCATION));
        Reply::NotKept {
            status: response.status.as_u16(),
            location: location.map(HeaderValue::as_bytes),
        }
    }
}

impl Kept<'_> {
    pub(crate) fn has_coding(&self) -> bool {
        self.headers.iter().any(|(name, _)| *name == "content-encoding")
    }

    /// `plaintext` is the buffer that this was read from. The response shares it.
    pub(crate) fn replay(&self, plaintext: &Bytes) -> Result<HttpResponse, Error> {
        let status = StatusCode::from_u16(self.status).map_err(|_| Error::Damaged)?;
        let mut response = HttpResponse::with_body(status, plaintext.slice_ref(self.body).boxed());
        let headers = response.headers_mut();
        for (name, value) in &self.headers {
            let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| Error::Damaged)?;
            let value = HeaderValue::from_maybe_shared(plaintext.slice_ref(value));
            headers.append(name, value.map_err(|_| Error::Damaged)?);
        }
        const TRUE: HeaderValue = HeaderValue::from_static("true");
        headers.insert(IDEMPOTENCY_REPLAYED, TRUE);
        headers.insert(IDEMPOTENT_REPLAYED, TRUE);
        Ok(response)
    }
}

fn is_replayable(name: &HeaderName, connection: &[HeaderValue]) -> bool {
    let is_listed = |line: &HeaderValue| {
        let mut options = line.as_bytes().split(|&byte| byte == b',');
        options.any(|option| option.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    let is_hop_by_hop = matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || connection.iter().any(is_listed);
    !is_hop_by_hop && name != header::SET_COOKIE && name != header::DATE
}
