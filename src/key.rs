//! The client's key, and the ids made from it.

use std::borrow::Cow;

use actix_web::http::header::{HeaderMap, HeaderName, HeaderValue};

use crate::{digest, store::RecordId};

/// `Idempotency-Key`, the request header. Browsers need it among the CORS allowed headers.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

const MAX_LENGTH: usize = 255;

/// 1 to 255 visible ASCII characters, taken as they are.
#[derive(Clone)]
pub(crate) struct Key(HeaderValue);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum InvalidKey {
    #[error("The idempotency key was sent more than once, with different values.")]
    Repeated,
    #[error("The idempotency key is empty.")]
    Empty,
    #[error("The idempotency key is longer than 255 bytes.")]
    TooLong,
    #[error("The idempotency key has a space or another character that is not visible ASCII.")]
    Character,
}

/// Where a request meets the engine. Each place has its own records, so that an outer one never
/// answers ahead of an inner one's guards.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// How many places with the same `is_standard_header` lie further out.
    pub(crate) depth: u8,
    pub(crate) is_marker: bool,
    pub(crate) is_standard_header: bool,
}

impl Key {
    #[inline]
    pub(crate) fn from_header(
        headers: &HeaderMap,
        name: &HeaderName,
    ) -> Option<Result<Self, InvalidKey>> {
        match headers.get_all(name).as_slice() {
            [] => None,
            [value, repeats @ ..] if repeats.iter().all(|repeat| repeat == value) => {
                Some(Self::checked(value.clone()))
            }
            _ => Some(Err(InvalidKey::Repeated)),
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

    /// An empty `scope` stands for no caller. `route` comes from [`without_names`], or is a path.
    pub(crate) fn record_id(
        &self,
        place: Place,
        scope: &str,
        method: &str,
        route: &str,
    ) -> RecordId {
        let place = [place.depth, place.is_marker.into(), place.is_standard_header.into()];
        let fields =
            [&place, scope.as_bytes(), method.as_bytes(), route.as_bytes(), self.as_bytes()];
        digest::finish(digest::of_fields(b'I', &fields)).into()
    }
}

/// `/orders/{id:\d{2}}` becomes `/orders/{:\d{2}}`, so that renaming a parameter keeps its records.
pub(crate) fn without_names(pattern: &str) -> Cow<'_, str> {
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
