//! The client's key, and the ids made from it.

use std::borrow::Cow;

use actix_web::{
    HttpRequest,
    http::header::{HeaderMap, HeaderName, HeaderValue},
};

use crate::{digest, store::RecordId};

/// `Idempotency-Key`, the request header. Browsers need it among the CORS allowed headers.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

const MAX_LENGTH: usize = 255;

/// 1 to 255 visible ASCII characters, taken as they are.
#[derive(Clone)]
pub(crate) struct Key(HeaderValue);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum InvalidKey {
    #[error("The idempotency key was sent more than once.")]
    Repeated,
    #[error("The idempotency key is empty.")]
    Empty,
    #[error("The idempotency key is longer than 255 bytes.")]
    TooLong,
    #[error("The idempotency key has a space or another character that is not visible ASCII.")]
    Character,
}

/// Keeps apart the records of the positions that a request passes, so that an outer one never
/// answers ahead of an inner one's guards.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    /// How many positions with the same `is_standard_header` lie further out.
    pub(crate) depth: u8,
    pub(crate) is_marker: bool,
    pub(crate) is_standard_header: bool,
}

impl Key {
    pub(crate) fn from_header(
        headers: &HeaderMap,
        name: &HeaderName,
    ) -> Result<Option<Self>, InvalidKey> {
        match headers.get_all(name).as_slice() {
            [] => Ok(None),
            [value] => Self::checked(value.clone()).map(Some),
            _ => Err(InvalidKey::Repeated),
        }
    }

    pub(crate) fn from_text(text: String) -> Result<Self, InvalidKey> {
        Self::checked(text.try_into().map_err(|_| InvalidKey::Character)?)
    }

    fn checked(value: HeaderValue) -> Result<Self, InvalidKey> {
        match value.as_bytes() {
            [] => Err(InvalidKey::Empty),
            bytes if bytes.len() > MAX_LENGTH => Err(InvalidKey::TooLong),
            bytes if !bytes.iter().all(u8::is_ascii_graphic) => Err(InvalidKey::Character),
            _ => Ok(Self(value)),
        }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(crate) fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }

    /// An empty `scope` is the key space of no caller.
    pub(crate) fn record_id(&self, space: Space, scope: &str, request: &HttpRequest) -> RecordId {
        let pattern = request.match_pattern();
        let route = pattern.as_deref().map_or(request.path().into(), without_names);
        let space = [space.depth, space.is_marker.into(), space.is_standard_header.into()];
        let method = request.method().as_str();
        let fields =
            [&space, scope.as_bytes(), method.as_bytes(), route.as_bytes(), self.as_bytes()];
        digest::finish(digest::of_fields(b'I', &fields)).into()
    }
}

/// `/orders/{id:\d{2}}` becomes `/orders/{:\d{2}}`, so that renaming a parameter keeps its records.
fn without_names(pattern: &str) -> Cow<'_, str> {
    if !pattern.contains('{') {
        return pattern.into();
    }
    let (mut depth, mut in_name) = (0_usize, false);
    let is_kept = |character: &char| {
        match character {
            '{' => (in_name, depth) = (depth == 0, depth + 1),
            '}' => (in_name, depth) = (false, depth.saturating_sub(1)),
            ':' => in_name = false,
            _ => return !in_name,
        }
        true
    };
    pattern.chars().filter(is_kept).collect()
}
