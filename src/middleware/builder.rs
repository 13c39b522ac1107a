use std::{fmt, future::ready, path::PathBuf, sync::Arc, time::Duration};

use actix_web::{
    FromRequest, HttpRequest, HttpResponse,
    http::{StatusCode, header::HeaderName},
};

use super::{build_error::BuildError, idempotency::Idempotency, service::transform};
use crate::{
    engine::{
        key_source::KeySource,
        marker::IntoTtl,
        outcome::Outcome,
        scope::{Caller, ScopeSource},
        settings::{Fallback, Options, Settings},
    },
    problem::Problem,
    record::CredentialHeaders,
    store::{FileStore, Store},
};

/// Configures [`Idempotency`], and is itself a middleware once it has a scope.
///
/// It may be made inside or outside `HttpServer::new`. Bad settings stop the server's start.
///
/// Leaving out the scope does not compile:
///
/// ```compile_fail,E0277
/// actix_web::App::new().wrap(actix_web_idempotency::Idempotency::builder().ttl(60));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder<State = Scoped> {
    scope: State,
    store: Option<Arc<dyn Store>>,
    options: Options,
}

/// The state of a [`Builder`] that has no scope yet.
#[derive(Clone, Copy, Debug)]
pub struct NoScope;

/// The state of a [`Builder`] that has a scope.
#[derive(Clone)]
pub struct Scoped(ScopeSource);

/// Implemented by [`Scoped`], so that a missing scope gets a clear compiler message.
#[diagnostic::on_unimplemented(
    message = "the idempotency middleware needs a scope, which says whose key a request carries",
    label = "call `.scope(..)`, `.scope_from(..)` or `.webhook(..)` on this builder",
    note = "for example: `.scope(|caller| caller.extensions().get::<User>().map(|user| user.id))`"
)]
pub trait HasScope: Clone + Into<Scoped> {}

impl HasScope for Scoped {}

impl Idempotency {
    /// Starts with the default settings. A [`scope`](Builder::scope) must follow.
    pub fn builder() -> Builder<NoScope> {
        Builder { scope: NoScope, store: None, options: Options::default() }
    }
}

impl<State> Builder<State> {
    /// Says whose key a request carries. Callers with different scopes never share a response.
    ///
    /// Return an owned value, such as `user.name.clone()` or `format!("{}/{}", tenant_id, user_id)`.
    /// With `None` or an empty string the request proceeds and nothing is stored. The closure is
    /// called again after the handler, to notice authentication that ran too late.
    pub fn scope<T: ToString>(
        self,
        scope: impl Fn(&Caller<'_>) -> Option<T> + Send + Sync + 'static,
    ) -> Builder {
        let name = move |caller: &Caller<'_>| scope(caller).map(|scope| scope.to_string());
        self.with_scope(ScopeSource::Closure(Arc::new(name)))
    }

    /// Takes the scope from the app's own authentication extractor, which then runs for replays
    /// too. It gets no body.
    ///
    /// Its refusal is the answer at a `.wrap(Idempotent)` and under [`RequireKey`](crate::RequireKey);
    /// take an `Option` of it to let guests through. Before routing, where the route may be public,
    /// a 408, 425, 429 or 5xx is the answer, and any other 4xx means no scope.
    ///
    /// A missing `ReqData` is a 500, so use [`scope`](Self::scope) for extensions.
    pub fn scope_from<E: FromRequest + 'static, T: ToString>(
        self,
        scope: impl Fn(E) -> Option<T> + Send + Sync + 'static,
    ) -> Builder {
        self.with_scope(ScopeSource::extractor(move |value| Some(scope(value)?.to_string())))
    }

    /// Takes the place of [`scope`](Self::scope) on a route for a sender that delivers each event until
    /// it gets a 2xx. `sender` is any fixed name for it, and the closure finds the event's id.
    ///
    /// Only a 2xx is recorded, and a later delivery gets its status without a body. Neither body nor
    /// credentials are compared, so the handler may check the signature itself. The closure gets the
    /// first 1 MiB of the body, and with `None` the delivery is not protected.
    ///
    /// ```
    /// use actix_web::{HttpResponse, web};
    /// use actix_web_idempotency::{Idempotency, Idempotent};
    ///
    /// let once_per_event = Idempotency::builder().webhook("github", |request, _body| {
    ///     Some(request.headers().get("x-github-delivery")?.to_str().ok()?.to_owned())
    /// });
    /// web::resource("/events").app_data(Idempotent).wrap(once_per_event).post(HttpResponse::Ok);
    /// ```
    pub fn webhook<T: Into<String>>(
        self,
        sender: impl Into<String>,
        event_id: impl Fn(&HttpRequest, &[u8]) -> Option<T> + Send + Sync + 'static,
    ) -> Builder {
        let sender = sender.into();
        let mut builder = self.key_from(event_id).scope(move |_| Some(sender.clone()));
        builder.options.reply.is_status_only = true;
        builder
    }

    fn with_scope(self, scope: ScopeSource) -> Builder {
        Builder { scope: Scoped(scope), store: self.store, options: self.options }
    }

    /// Sets how long a response is replayed after it was recorded, in seconds or as a `Duration`.
    /// The default is a day.
    pub fn ttl(mut self, ttl: impl IntoTtl) -> Self {
        self.options.ttl = ttl.into_ttl();
        self
    }

    /// Uses a [`FileStore`] in this directory.
    ///
    /// The default is a folder in the user's cache directory, named after the executable's file
    /// name. Set this, or a [`store`](Self::store), wherever a deploy replaces the container.
    pub fn cache_dir(self, dir: impl Into<PathBuf>) -> Self {
        self.store(FileStore::new(dir))
    }

    /// Uses this store, which may be an `Arc<dyn Store>`.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Some(Arc::new(store));
        self
    }

    /// Sets how long a duplicate waits for the first request. The default is 10 s; zero answers at
    /// once.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = wait;
        self
    }

    /// When the wait runs out: refuse with 409 (the default), or execute beside the first request.
    pub fn when_busy(mut self, fallback: Fallback) -> Self {
        self.options.when_busy = fallback;
        self
    }

    /// When an earlier attempt's outcome is unknown: execute as a
    /// [recovery](crate::IdempotencyKey::is_recovery) (the default), or refuse with 410.
    pub fn when_interrupted(mut self, fallback: Fallback) -> Self {
        self.options.when_interrupted = fallback;
        self
    }

    /// When the store cannot be asked: refuse with 503 (the default), or execute unprotected.
    pub fn when_store_fails(mut self, fallback: Fallback) -> Self {
        self.options.when_store_fails = fallback;
        self
    }

    /// Says which responses are recorded. A [`Disposition`](crate::Disposition) overrules it.
    ///
    /// The default is 2xx, 3xx, and each 4xx that neither a header nor time can cure: not 401, 403,
    /// 406 to 408, 411, 412, 415 to 417, 421, 423, 425, 426, 428, 429, 431, or any with
    /// `Retry-After`. Under [`key_from`](Self::key_from) it is no 4xx. A 5xx that is not recorded
    /// is an interruption; any other such response frees the key.
    pub fn record_if(mut self, rule: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        self.options.record_if = Some(Arc::new(rule));
        self
    }

    /// Sets the largest response body that is kept. The default is 4 MiB. A larger one is served,
    /// and its retries get 410.
    pub fn max_response_size(mut self, bytes: usize) -> Self {
        self.options.max_response_size = bytes;
        self
    }

    /// Reads the key from this header instead of `Idempotency-Key`.
    pub fn header(mut self, name: HeaderName) -> Self {
        self.options.set_key(KeySource::header(name), false);
        self
    }

    /// Takes the key from the request's head and body, instead of the header. For a webhook, see
    /// [`webhook`](Self::webhook). The usual key rules apply to the result, and `None` is a request without a key.
    /// For one route, wrap that route in an `Idempotency` of its own.
    ///
    /// Of a body above 1 MiB the closure gets the first 1 MiB. Add [`RequireKey`](crate::RequireKey)
    /// so that a request whose key is not found is refused.
    pub fn key_from<T: Into<String>>(
        mut self,
        find: impl Fn(&HttpRequest, &[u8]) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let find = move |request: &_, body: &_| find(request, body).map(Into::into);
        self.options.set_key(KeySource::Custom(Arc::new(find)), false);
        self
    }

    /// Compares bodies by what the closure makes of them, for bodies with a field that changes on
    /// each attempt. Method, path, query and media type still count.
    ///
    /// A body above 1 MiB is compared by the default rule.
    pub fn fingerprint<T: AsRef<[u8]>>(
        mut self,
        reduce: impl Fn(&HttpRequest, &[u8]) -> T + Send + Sync + 'static,
    ) -> Self {
        let reduce = move |request: &_, body: &_| reduce(request, body).as_ref().to_vec();
        self.options.fingerprint = Some(Arc::new(reduce));
        self
    }

    /// Adds request headers that select the operation, such as a tenant or an API version. The same
    /// key with another value gets 422.
    pub fn fingerprint_headers(mut self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.options.fingerprint_headers = sorted(names);
        self
    }

    /// Names the headers that a retry must repeat where the scope is unverified; see [`Caller`].
    /// The default is `Authorization`, `X-Api-Key` and `Cookie`.
    pub fn credential_headers(mut self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.options.credential_headers = CredentialHeaders::new(sorted(names));
        self
    }

    /// Keeps these response headers out of the record, such as a request id or a fresh token. Only
    /// the first response has them.
    pub fn omit_headers(mut self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.options.reply.omitted = names.into_iter().collect();
        self
    }

    /// Claims keys only at `.wrap(Idempotent)` markers, so that other routes never meet the key
    /// check or the store. An `.app_data(Idempotent)` then protects nothing, and logs an error.
    pub fn at_routes_only(mut self) -> Self {
        self.options.at_routes_only = true;
        self
    }

    /// Gives refusals the app's own shape. `Retry-After` and `Location` are added where they are
    /// due and missing.
    pub fn error_handler(
        mut self,
        reshape: impl Fn(&Problem, &HttpRequest) -> HttpResponse + Send + Sync + 'static,
    ) -> Self {
        self.options.error_handler = Some(Arc::new(reshape));
        self
    }

    /// Calls the closure with every keyed request's outcome, also where the client has gone. It
    /// runs on the worker, so keep it quick.
    pub fn observe(mut self, observer: impl Fn(&Outcome) + Send + Sync + 'static) -> Self {
        self.options.observe = Some(Arc::new(observer));
        self
    }

    /// Checks the settings, opens the store and logs where it is.
    pub fn build(self) -> Result<Idempotency, BuildError>
    where
        State: HasScope,
    {
        let (Scoped(scope), options) = (self.scope.into(), self.options);
        if options.ttl.is_zero() {
            return Err(BuildError::ZeroTtl);
        }
        if options.max_response_size == 0 {
            return Err(BuildError::ZeroResponseSize);
        }
        let store: Arc<dyn Store> = match self.store {
            Some(store) => store,
            None => Arc::new(FileStore::for_this_program().map_err(|source| {
                let store = "the default directory (set `cache_dir`)".to_owned();
                BuildError::Store { store, source }
            })?),
        };
        store.open().map_err(|source| BuildError::Store { store: store.describe(), source })?;
        log::info!("idempotency records are kept in {}, for {:?}", store.describe(), options.ttl);
        Ok(Idempotency(Settings::new(store, scope, options)))
    }
}

/// Their order must not matter to stored records.
fn sorted(names: impl IntoIterator<Item = HeaderName>) -> Vec<HeaderName> {
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names
}

transform!(impl<State: HasScope> for Builder<State>, |builder, service| {
    match builder.clone().build() {
        Ok(idempotency) => idempotency.new_transform(service),
        Err(error) => {
            error.announce();
            ready(Err(()))
        }
    }
});

impl<State> fmt::Debug for Builder<State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

impl fmt::Debug for Scoped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scoped")
    }
}
