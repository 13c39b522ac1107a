//! The middleware that an app, a scope or a resource wraps.

use std::fmt;

use super::service::{Entrance, Kind, transform};
use crate::{
    engine::settings::Settings,
    operation::{limit::within_limit, shutdown},
    store::{self, RecordId},
};

/// The middleware, and a handle to its store. Clones share the store.
///
/// [`Idempotency::builder()`] can be wrapped directly. Call [`build`](crate::Builder::build) to get
/// start-up errors as values, or to keep a handle.
#[derive(Clone)]
pub struct Idempotency(pub(super) Settings);

impl Idempotency {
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
        shutdown::drain().await;
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Idempotency").field(&self.0.store.describe()).finish()
    }
}

transform!(impl for Idempotency, |this, service| Kind::Idempotency(Entrance::new(&this.0)).around(service));
