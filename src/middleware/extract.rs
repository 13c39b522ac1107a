use std::fmt;

use actix_web::{
    Error, FromRequest, HttpRequest,
    dev::Payload,
    error::InternalError,
    http::{Method, Uri},
};
use futures_util::future::LocalBoxFuture;

use crate::{
    digest,
    engine::{KeySource, Settings, Visit, refusal},
    key::{IDEMPOTENCY_KEY, Key},
    problem::{Cause, Problem},
};

/// Extracts the request's key. Without one it answers 400; take `Option<IdempotencyKey>` where a
/// key is optional.
///
/// ```
/// use actix_web_idempotency::IdempotencyKey;
///
/// async fn pay(key: IdempotencyKey) -> String {
///     // The same on every attempt, so the provider charges once even after a crash here.
///     key.derive("charge")
/// }
/// ```
#[derive(Clone)]
pub struct IdempotencyKey {
    key: Key,
    scope: String,
    method: Method,
    uri: Uri,
    is_recovery: bool,
}

impl IdempotencyKey {
    /// The key, as the client sent it.
    pub fn as_str(&self) -> &str {
        self.key.as_str()
    }

    /// Whether an earlier attempt with this key was interrupted, and may have done part or all of
    /// the work.
    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }

    /// A UUID to use as the idempotency key of a call to another service.
    ///
    /// It is the same for the same scope, method, path, key and `label`, in every release, and
    /// differs otherwise. Requests without a scope all count as one caller.
    pub fn derive(&self, label: &str) -> String {
        let fields = [&self.scope, self.method.as_str(), self.uri.path(), self.as_str(), label];
        let digest = digest::finish(digest::of_fields(b'D', &fields.map(str::as_bytes)));
        // Shaped as version 4, the one that every provider's validator accepts.
        let bytes = std::array::from_fn(|index| digest[index]);
        uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
    }

    async fn find(request: HttpRequest) -> Result<Self, Error> {
        let visit = Visit::of(&request);
        let settings = visit.as_ref().map(|visit| &*visit.settings);
        let (key, mut scope, is_recovery) = match visit.as_ref().and_then(|v| v.operation.as_ref())
        {
            Some(found) => (found.key.clone(), found.scope.clone(), found.is_recovery),
            None => {
                let key = from_header(&request, settings).map_err(|cause| {
                    let problem = Problem::from(cause);
                    let response = refusal(settings, &problem, &request);
                    InternalError::from_response(problem, response)
                })?;
                (key, String::new(), false)
            }
        };
        // Even on a route that is not protected, two callers must not derive the same key.
        if let Some(settings) = settings.filter(|_| scope.is_empty()) {
            scope = settings.scope.find(&request).await?.name;
        }
        let (method, uri) = (request.method().clone(), request.uri().clone());
        Ok(Self { key, scope, method, uri, is_recovery })
    }
}

/// For a request in which no position has found a key, as in a test of the bare handler.
fn from_header(request: &HttpRequest, settings: Option<&Settings>) -> Result<Key, Cause> {
    let name = match settings.map(|settings| &settings.options.key) {
        Some(KeySource::Custom(_)) => return Err(Cause::MissingKey),
        Some(KeySource::Header(name)) => name.clone(),
        None => IDEMPOTENCY_KEY,
    };
    Key::from_header(request.headers(), &name).map_err(Cause::InvalidKey)?.ok_or(Cause::MissingKey)
}

impl FromRequest for IdempotencyKey {
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        Box::pin(Self::find(request.clone()))
    }
}

impl fmt::Debug for IdempotencyKey {
    /// Leaves out the key and the scope, which together unseal the record.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("IdempotencyKey");
        out.field("is_recovery", &self.is_recovery).finish_non_exhaustive()
    }
}
