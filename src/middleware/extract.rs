use std::{
    fmt,
    future::{Ready, ready},
};

use actix_web::{
    Error, FromRequest, HttpRequest,
    dev::Payload,
    error::InternalError,
    http::{Method, Uri},
};

use crate::{
    digest,
    engine::{KeySource, Visit, refusal},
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

    fn find(request: &HttpRequest, visit: Option<&Visit>) -> Result<Self, Cause> {
        let (key, scope, is_recovery) = match visit.and_then(|visit| visit.operation.as_ref()) {
            Some(found) => (found.key.clone(), found.scope.clone(), found.is_recovery),
            // No position has looked for a key, as in a test of the bare handler.
            None => {
                let name = match visit.map(|visit| &visit.settings.options.key) {
                    Some(KeySource::Custom(_)) => return Err(Cause::MissingKey),
                    Some(KeySource::Header(name)) => name.clone(),
                    None => IDEMPOTENCY_KEY,
                };
                let key = Key::from_header(request.headers(), &name).map_err(Cause::InvalidKey)?;
                (key.ok_or(Cause::MissingKey)?, String::new(), false)
            }
        };
        let (method, uri) = (request.method().clone(), request.uri().clone());
        Ok(Self { key, scope, method, uri, is_recovery })
    }
}

impl FromRequest for IdempotencyKey {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let visit = Visit::of(request);
        ready(Self::find(request, visit.as_deref()).map_err(|cause| {
            let problem = Problem::from(cause);
            let response = refusal(visit.as_ref().map(|v| &*v.settings), &problem, request);
            InternalError::from_response(problem, response).into()
        }))
    }
}

impl fmt::Debug for IdempotencyKey {
    /// Leaves out the key and the scope, which together unseal the record.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("IdempotencyKey");
        out.field("is_recovery", &self.is_recovery).finish_non_exhaustive()
    }
}
