//! What the builder decided.

use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse, ResponseError,
    dev::{RequestHead, ServiceRequest},
    http::{Method, StatusCode, header::HeaderName},
};

use super::{Outcome, Reason, ScopeSource, upload};
use crate::{
    key::{IDEMPOTENCY_KEY, Key},
    problem::{Cause, Problem},
    store::Store,
};

/// What to do when a request cannot be given the full guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Answer with a refusal, and do not run the handler.
    Refuse,
    /// Run the handler, though the work may then be done twice.
    Execute,
}

type OnRequest<T> = Arc<dyn Fn(&HttpRequest, &[u8]) -> T + Send + Sync>;
type Reshape = Arc<dyn Fn(&Problem, &HttpRequest) -> HttpResponse + Send + Sync>;
type Observer = Arc<dyn Fn(&Outcome) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) scope: ScopeSource,
    pub(crate) options: Options,
}

/// The settings that have defaults.
#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) key: KeySource,
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
    pub(crate) when_busy: Fallback,
    pub(crate) when_interrupted: Fallback,
    pub(crate) when_store_fails: Fallback,
    pub(crate) max_response_size: usize,
    pub(crate) at_routes_only: bool,
    pub(crate) credential_headers: Vec<HeaderName>,
    pub(crate) record_if: Arc<dyn Fn(StatusCode) -> bool + Send + Sync>,
    pub(crate) fingerprint: Option<OnRequest<Vec<u8>>>,
    pub(crate) error_handler: Option<Reshape>,
    pub(crate) observe: Option<Observer>,
}

#[derive(Clone)]
pub(crate) enum KeySource {
    Header(HeaderName),
    Custom(OnRequest<Option<String>>),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            key: KeySource::STANDARD,
            ttl: Duration::from_secs(86_400),
            wait: Duration::from_secs(10),
            when_busy: Fallback::Refuse,
            when_interrupted: Fallback::Execute,
            when_store_fails: Fallback::Refuse,
            max_response_size: 4 << 20,
            at_routes_only: false,
            credential_headers: ["authorization", "x-api-key"].map(HeaderName::from_static).into(),
            record_if: Arc::new(is_final),
            fingerprint: None,
            error_handler: None,
            observe: None,
        }
    }
}

/// The exceptions say "come back", and had no effect.
fn is_final(status: StatusCode) -> bool {
    let status = status.as_u16();
    (200..500).contains(&status) && !matches!(status, 401 | 403 | 408 | 425 | 429)
}

#[inline]
pub(crate) fn takes_part(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
}

impl KeySource {
    pub(crate) const STANDARD: Self = Self::Header(IDEMPOTENCY_KEY);

    pub(crate) fn is_standard(&self) -> bool {
        matches!(self, Self::Header(name) if name == IDEMPOTENCY_KEY)
    }

    /// A cheap test that `find` may give a key or an error.
    #[inline]
    pub(crate) fn may_find(&self, head: &RequestHead) -> bool {
        takes_part(&head.method)
            && match self {
                Self::Header(name) => head.headers.contains_key(name),
                Self::Custom(_) => true,
            }
    }

    pub(crate) async fn find(&self, request: &mut ServiceRequest) -> Result<Option<Key>, Reason> {
        let key = match self {
            _ if !takes_part(request.method()) => Ok(None),
            Self::Header(name) => Key::from_header(request.headers(), name),
            Self::Custom(find) => {
                let start = Box::pin(upload::peek(request)).await?;
                let key = find(request.request(), start.first_mebibyte());
                key.map(Key::from_text).transpose()
            }
        };
        Ok(key.map_err(Cause::InvalidKey)?)
    }
}

/// The problem in the app's own shape, if it has one.
pub(crate) fn refusal(
    settings: Option<&Settings>,
    problem: &Problem,
    request: &HttpRequest,
) -> HttpResponse {
    let Some(reshape) = settings.and_then(|s| s.options.error_handler.as_ref()) else {
        return problem.error_response();
    };
    let mut response = reshape(problem, request);
    problem.add_headers(&mut response);
    response
}
