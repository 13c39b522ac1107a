//! What routes and handlers tell the engine.

use std::time::Duration;

use actix_web::HttpRequest;

use crate::store::LONGEST_TTL;

/// Marks a route as protected. It works as data and as middleware, and is inert without an
/// [`Idempotency`](crate::Idempotency) further out.
///
/// | Spelling | The replay happens | Use it when authentication and authorization |
/// | --- | --- | --- |
/// | `.app_data(Idempotent)` | where `Idempotency` is wrapped | run outside that point |
/// | `.wrap(Idempotent)` | at the marker, after routing and all middleware around it | sit on a scope or resource |
///
/// ```
/// use actix_web::{HttpResponse, post, web};
/// use actix_web_idempotency::Idempotent;
///
/// web::resource("/orders").app_data(Idempotent).post(HttpResponse::Created);
/// web::resource("/quotes").wrap(Idempotent.ttl(60)).post(HttpResponse::Created);
///
/// #[post("/refunds", wrap = "Idempotent")]
/// async fn refund() -> HttpResponse {
///     HttpResponse::Created().finish()
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Idempotent {
    pub(crate) ttl: Option<Duration>,
}

/// The marker, with the builder's TTL. See [the type](struct@Idempotent).
#[allow(non_upper_case_globals)]
pub const Idempotent: Idempotent = Idempotent { ttl: None };

impl Idempotent {
    /// Sets how long this route's responses are replayed, in seconds or as a `Duration`.
    ///
    /// Zero would protect nothing: it logs an error, and the builder's TTL applies.
    pub fn ttl(self, ttl: impl IntoTtl) -> Self {
        let ttl = Some(ttl.into_ttl()).filter(|ttl| !ttl.is_zero());
        if ttl.is_none() {
            log::error!("`Idempotent.ttl` must be above zero; the builder's TTL applies");
        }
        Self { ttl }
    }

    /// The marker in either spelling. `.app_data` is seen only after routing.
    pub(crate) fn find(wrapped: Option<Self>, request: &HttpRequest) -> Option<Self> {
        wrapped.or_else(|| request.app_data().copied())
    }
}

/// In the extensions of a request that has passed `RequireKey`.
pub(crate) struct KeyRequired;

/// For logs. The path itself is the caller's text.
pub(crate) fn route(request: &HttpRequest) -> String {
    request.match_pattern().unwrap_or_default()
}

/// A TTL: whole seconds, or a [`Duration`]. More than a century counts as a century.
#[diagnostic::on_unimplemented(note = "a TTL is seconds as a `u64`, or a `std::time::Duration`")]
pub trait IntoTtl {
    /// The TTL as a duration.
    fn into_ttl(self) -> Duration;
}

impl IntoTtl for Duration {
    fn into_ttl(self) -> Duration {
        self.min(LONGEST_TTL)
    }
}

impl IntoTtl for u64 {
    fn into_ttl(self) -> Duration {
        Duration::from_secs(self).into_ttl()
    }
}

/// Put into a response's extensions, it overrules what the status would decide.
///
/// ```
/// use actix_web::HttpResponse;
/// use actix_web_idempotency::Disposition;
///
/// // The provider was never reached, so the retry need not be a recovery.
/// let mut response = HttpResponse::BadGateway().finish();
/// response.extensions_mut().insert(Disposition::Release);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// Record the response, and replay it to every retry.
    Record,
    /// Nothing happened: the retry runs as a first attempt.
    Release,
    /// Something may have happened: the retry is a recovery.
    Unknown,
}
