use std::fmt;

use actix_web::{
    Error, FromRequest, HttpRequest,
    dev::Payload,
    http::{Method, Uri},
};
use futures_util::future::LocalBoxFuture;

use super::refuse::refuse;
use crate::{
    digest,
    engine::{
        context::RequestContext,
        key_source::{KeySource, Lookup},
    },
    key::Key,
    problem::Cause,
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
        digest::derived_key([
            &self.scope,
            self.method.as_str(),
            self.uri.path(),
            self.as_str(),
            label,
        ])
    }

    pub(super) fn has_scope(&self) -> bool {
        !self.scope.is_empty()
    }

    pub(super) async fn find(request: HttpRequest) -> Result<Self, Error> {
        let context = RequestContext::of(&request);
        let context = context.as_deref();
        let (key, mut scope) = match context.and_then(|context| context.operation.as_ref()) {
            Some(found) => (found.key.clone(), found.scope.name.clone()),
            None => {
                let key = from_header(&request, context);
                (key.map_err(|cause| refuse(context, cause, &request))?, String::new())
            }
        };
        // Even on a route that is not protected, two callers must not derive the same key.
        if let Some(context) = context.filter(|_| scope.is_empty()) {
            scope = context.settings.scope.find(&request).await?.name;
        }
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let is_recovery = context.is_some_and(|context| context.is_recovery);
        Ok(Self { key, scope, method, uri, is_recovery })
    }
}

/// For a request in which no layer has found a key, as in a test of the bare handler.
fn from_header(request: &HttpRequest, context: Option<&RequestContext>) -> Result<Key, Cause> {
    let source = context.map_or(&KeySource::Standard, |context| &context.settings.options.key);
    match source.look_up(request.head()) {
        Lookup::Found(key) => key.map_err(Cause::InvalidKey),
        Lookup::Absent | Lookup::InBody(_) => Err(Cause::MissingKey),
    }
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
