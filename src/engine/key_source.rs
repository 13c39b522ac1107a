//! Where a request's key is.

use std::sync::Arc;

use actix_web::{
    HttpRequest,
    dev::RequestHead,
    http::{Method, header::HeaderName},
};

use crate::key::{IDEMPOTENCY_KEY, InvalidKey, Key};

pub(crate) type OnRequest<T> = Arc<dyn Fn(&HttpRequest, &[u8]) -> T + Send + Sync>;

#[derive(Clone)]
pub(crate) enum KeySource {
    Standard,
    Header(HeaderName),
    Custom(OnRequest<Option<String>>),
}

/// What the request's head says about its key.
pub(crate) enum Lookup {
    Absent,
    Found(Result<Key, InvalidKey>),
    InBody(OnRequest<Option<String>>),
}

impl KeySource {
    pub(crate) fn header(name: HeaderName) -> Self {
        if name == IDEMPOTENCY_KEY { Self::Standard } else { Self::Header(name) }
    }

    pub(crate) fn is_standard(&self) -> bool {
        matches!(self, Self::Standard)
    }

    /// Whether the key is part of what is sent, so that the sender cannot pick a new one.
    pub(crate) fn is_fixed_by_sender(&self) -> bool {
        matches!(self, Self::Custom(_))
    }

    /// Whatever the method.
    #[inline]
    pub(crate) fn look_up(&self, head: &RequestHead) -> Lookup {
        static STANDARD: HeaderName = IDEMPOTENCY_KEY;
        let name = match self {
            Self::Standard => &STANDARD,
            Self::Header(name) => name,
            Self::Custom(find) => return Lookup::InBody(Arc::clone(find)),
        };
        Key::from_header(&head.headers, name).map_or(Lookup::Absent, Lookup::Found)
    }
}

#[inline]
pub(crate) fn takes_part(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
}
