//! Whose key a request carries.

use std::{
    cell::{Cell, Ref},
    fmt,
    sync::Arc,
};

use actix_web::{
    Error, FromRequest, HttpMessage, HttpRequest,
    dev::{Extensions, Payload},
    http::header::HeaderMap,
};
use futures_util::future::LocalBoxFuture;

use super::marker::route;
use crate::store::RecordId;

/// The request, as the [`scope`](crate::Builder::scope) closure sees it.
///
/// A scope that comes from [`extensions`](Self::extensions) alone counts as authenticated. Any
/// other is unverified, and its replays are bound to the first request's
/// [credentials](crate::Builder::credential_headers).
pub struct Caller<'a> {
    request: &'a HttpRequest,
    has_read_extensions: Cell<bool>,
    has_read_request: Cell<bool>,
}

impl<'a> Caller<'a> {
    /// What the app's middleware has put into the request so far.
    pub fn extensions(&self) -> Ref<'a, Extensions> {
        self.has_read_extensions.set(true);
        self.request.extensions()
    }

    /// The request's headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.request().headers()
    }

    /// A header's value, if it is there and is text.
    pub fn header(&self, name: &str) -> Option<String> {
        // Parsing the name would allocate.
        let (_, value) =
            self.headers().iter().find(|(own, _)| own.as_str().eq_ignore_ascii_case(name))?;
        Some(value.to_str().ok()?.to_owned())
    }

    /// The whole request, for its cookies or its path.
    ///
    /// actix panics if a clone of it is kept, or if its `cookie` is called while the result of
    /// [`extensions`](Self::extensions) is alive. Read the extensions in a statement of their own.
    pub fn request(&self) -> &'a HttpRequest {
        self.has_read_request.set(true);
        self.request
    }
}

impl fmt::Debug for Caller<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller").finish_non_exhaustive()
    }
}

type Closure = dyn Fn(&Caller<'_>) -> Option<String> + Send + Sync;
type Extraction = LocalBoxFuture<'static, Result<Option<String>, Error>>;

#[derive(Clone)]
pub(crate) enum ScopeSource {
    Closure(Arc<Closure>),
    Extractor(Arc<dyn Fn(&HttpRequest) -> Extraction + Send + Sync>),
}

pub(crate) struct Scope {
    /// Empty for no scope.
    pub(crate) name: String,
    pub(crate) is_verified: bool,
    /// The extractor's 4xx. It is the answer only on a route that is known not to be public.
    pub(super) refusal: Cell<Option<Error>>,
}

impl Scope {
    pub(crate) fn is_known(&self) -> bool {
        !self.name.is_empty()
    }
}

impl ScopeSource {
    pub(crate) fn extractor<T: FromRequest + 'static>(
        name: impl Fn(T) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let name = Arc::new(name);
        Self::Extractor(Arc::new(move |request| {
            let (name, extraction) =
                (Arc::clone(&name), T::from_request(request, &mut Payload::None));
            Box::pin(async move { Ok(name(extraction.await.map_err(Into::<Error>::into)?)) })
        }))
    }

    /// Fails if the extractor could not tell who is calling, or asks the caller to come back.
    pub(crate) async fn find(&self, request: &HttpRequest) -> Result<Scope, Error> {
        let (name, is_verified, refusal) = match self {
            Self::Extractor(extract) => match extract(request).await {
                Ok(name) => (name, true, None),
                Err(error) => match error.as_response_error().status_code().as_u16() {
                    408 | 425 | 429 => return Err(error),
                    status @ 500.. => {
                        log::warn!(
                            "the `scope_from` extractor answered {status}; if it is a `ReqData`, use `scope`"
                        );
                        return Err(error);
                    }
                    _ => (None, true, Some(error)),
                },
            },
            Self::Closure(name) => {
                let caller = Caller {
                    request,
                    has_read_extensions: Cell::new(false),
                    has_read_request: Cell::new(false),
                };
                let name = name(&caller);
                (name, caller.has_read_extensions.get() && !caller.has_read_request.get(), None)
            }
        };
        Ok(Scope { name: name.unwrap_or_default(), is_verified, refusal: Cell::new(refusal) })
    }

    /// Whether something inside this layer named another caller than `before`.
    pub(crate) async fn came_late(&self, before: &Scope, request: &HttpRequest) -> bool {
        // An extractor may cost a database query, and it has authenticated the caller itself.
        if matches!(self, Self::Extractor(_)) && before.is_known() {
            return false;
        }
        // When in doubt the key counts as done.
        let after = self.find(request).await;
        let after = after.inspect_err(|_| {
            log::warn!(
                "the `scope_from` extractor failed after the handler, so its scope counts as late"
            )
        });
        after.map_or(true, |after| after.is_known() && after.name != before.name)
    }
}

pub(super) fn tell_of_late_scope(id: RecordId, request: &HttpRequest) {
    log::error!(
        "record {id} on {:?}: the scope appeared only inside the idempotency middleware, so retries \
         get 410 instead of the response. Wrap authentication after `Idempotency` so that it runs \
         first. Or mark the route with `.wrap(Idempotent)` inside it, as a scope from a path \
         parameter needs too",
        route(request)
    );
}
