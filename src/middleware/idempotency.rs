//! The middleware that an app, a scope or a resource wraps.

use std::fmt;

use super::service::{Entrance, Kind, transform};
use crate::{
    engine::settings::Settings,
    operation::{limit::within_limit, shutdown},
    store::{self, RecordId, transfer::CALL_LIMIT},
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
        within_limit(CALL_LIMIT, self.0.store.remove(id)).await
    }

    /// Waits for SIGTERM or SIGINT, and then [drains](Self::drain). It takes the place of actix's own
    /// signal handling, which would cut off the handlers whose clients have gone.
    ///
    /// ```no_run
    /// # use actix_web::{App, HttpServer};
    /// # async fn serve(idempotency: actix_web_idempotency::Idempotency) -> std::io::Result<()> {
    /// let shutdown = idempotency.shutdown_signal();
    /// HttpServer::new(move || App::new().wrap(idempotency.clone()))
    ///     .shutdown_signal(shutdown)
    ///     .bind("127.0.0.1:8080")?
    ///     .run()
    ///     .await
    /// # }
    /// ```
    pub fn shutdown_signal(&self) -> impl Future<Output = ()> + Send + use<> {
        let gate = self.0.gate.clone();
        async move {
            shutdown::signal().await;
            gate.drain().await;
        }
    }

    /// Stops this `Idempotency` and its clones from admitting new keys, which then get 503. Then waits
    /// up to 25 s for every claim in the process, even one whose client has gone.
    ///
    /// Call it before the server stops: a worker ends as soon as it has no connections.
    pub async fn drain(&self) {
        self.0.gate.drain().await;
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Idempotency").field(&self.0.store.describe()).finish()
    }
}

transform!(impl for Idempotency, |this, service| Kind::Idempotency(Entrance::new(&this.0)).around(service));
