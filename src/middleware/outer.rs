//! The middleware that an app, a scope or a resource wraps.

use std::{fmt, rc::Rc};

use actix_web::dev::RequestHead;

use super::{
    Builder, NoScope,
    service::{Role, transform},
};
use crate::{
    engine::{Position, Settings, Visit, detach, takes_part, within_limit},
    store::{self, RecordId},
};

/// The middleware, and a handle to its store. Clones share the store.
///
/// [`Idempotency::builder()`] can be wrapped directly. Call [`build`](Builder::build) to get
/// start-up errors as values, or to keep a handle.
#[derive(Clone)]
pub struct Idempotency(pub(super) Settings);

impl Idempotency {
    /// Starts with the default settings. A [`scope`](Builder::scope) must follow.
    pub fn builder() -> Builder<NoScope> {
        Builder::new()
    }

    /// Deletes an operation's record or trace, so that its key runs again, and says whether there
    /// was one. A request that is still running keeps its claim.
    ///
    /// Refusals, logs and [`Outcome`](crate::Outcome) give the id.
    pub async fn forget(&self, id: RecordId) -> Result<bool, store::Error> {
        within_limit(self.0.store.remove(id)).await
    }

    /// Waits for this process's handlers whose clients have gone, and for records that are still
    /// being written.
    ///
    /// A worker stops as soon as it has no connections, so after `run()` is too late:
    ///
    /// ```no_run
    /// # use actix_web::{App, HttpServer};
    /// # async fn serve(idempotency: actix_web_idempotency::Idempotency) -> std::io::Result<()> {
    /// let handle = idempotency.clone();
    /// HttpServer::new(move || App::new().wrap(idempotency.clone()))
    ///     .shutdown_signal(async move {
    ///         // This replaces actix's own signals: add SIGTERM if you get it.
    ///         let _ = actix_web::rt::signal::ctrl_c().await;
    ///         handle.drain().await;
    ///     })
    ///     .bind("127.0.0.1:8080")?
    ///     .run()
    ///     .await
    /// # }
    /// ```
    pub async fn drain(&self) {
        detach::drain().await;
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Idempotency").field(&self.0.store.describe()).finish()
    }
}

transform!(impl for Idempotency, |this, service| Role::Outer(Outer::new(&this.0)).around(service));

/// One worker's `Idempotency`.
pub(super) struct Outer {
    settings: Rc<Settings>,
    /// Then any request may open one.
    has_transactions: bool,
    /// Then `RequireKey` and the extractor need the settings even without a key.
    has_own_key_rules: bool,
}

impl Outer {
    fn new(settings: &Settings) -> Self {
        let options = &settings.options;
        Self {
            has_transactions: settings.store.transactions().is_some(),
            has_own_key_rules: !options.key.is_standard() || options.error_handler.is_some(),
            settings: Rc::new(settings.clone()),
        }
    }

    /// `None` for a request that needs nothing of the engine.
    #[inline]
    pub(super) fn position(
        &self,
        head: &RequestHead,
        outer: Option<Rc<Visit>>,
    ) -> Option<Position> {
        let may_have_key = self.settings.options.key.may_find(head);
        let is_needed = may_have_key
            || outer.is_some()
            || self.has_transactions
            || (self.has_own_key_rules && takes_part(&head.method));
        is_needed.then(|| Position {
            settings: Rc::clone(&self.settings),
            marker: None,
            outer,
            may_have_key,
        })
    }
}
