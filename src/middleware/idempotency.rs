//! The middleware that an app, a scope or a resource wraps.

use std::{fmt, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::service::{Entrance, Kind, transform};
use crate::{
    engine::{
        find::{FoundOperation, find},
        once::once,
        settings::Settings,
    },
    operation::{
        limit::within_limit,
        shutdown,
        step::{Step, StepError},
    },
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

    /// Looks up what became of a key, under either marker, and changes nothing.
    ///
    /// `route` is the pattern as declared, with its scopes, such as `/api/orders/{id}/pay`. Where an
    /// earlier route matches the same path, `.app_data(Idempotent)` uses that one's pattern, which is
    /// what [`Outcome::route`](crate::Outcome::route) reports.
    ///
    /// It checks no credentials, so pass a scope that the app has authenticated.
    ///
    /// ```
    /// use actix_web_idempotency::{Idempotency, OperationState, store::Error};
    ///
    /// async fn went_through(idempotency: &Idempotency, user: u64, key: &str) -> Result<bool, Error> {
    ///     let found = idempotency.find(user, "POST", "/orders", key).await?;
    ///     Ok(found.is_some_and(|operation| operation.state() == OperationState::Done))
    /// }
    /// ```
    pub fn find(
        &self,
        scope: impl ToString,
        method: impl AsRef<str>,
        route: &str,
        key: impl ToString,
    ) -> impl Future<Output = Result<Option<FoundOperation>, store::Error>> + Send {
        let (scope, method, key) =
            (scope.to_string(), method.as_ref().to_ascii_uppercase(), key.to_string());
        async move { find(&self.0, &scope, &method, route, key).await }
    }

    /// Runs `work` once for this scope and key, outside HTTP: for a queue consumer or a job. A duplicate
    /// waits, and gets the first value.
    ///
    /// It is one [step](crate::Steps) on its own, with this middleware's store, TTL and fallbacks. After
    /// an `Err`, a panic or a kill, the next call runs as a [recovery](Step::is_recovery). It works on any
    /// Tokio runtime, and its future is `Send` where the closure's is.
    ///
    /// ```
    /// use actix_web_idempotency::{Idempotency, store::MemoryStore};
    ///
    /// # #[actix_web::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(MemoryStore::isolated()).build()?;
    /// for delivery in [1, 2] {
    ///     let ship = async |_step| std::io::Result::Ok(delivery);
    ///     assert_eq!(idempotency.once("shipments", "message-7", ship).await?, 1);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn once<T: Serialize + DeserializeOwned, E>(
        &self,
        scope: impl ToString,
        key: impl ToString,
        work: impl AsyncFnOnce(Step) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, StepError<E>>> {
        once(&self.0, scope.to_string(), key.to_string(), work)
    }

    /// Checks that a new key could be claimed now, for a readiness probe. It fails during a shutdown.
    pub async fn ping(&self) -> Result<(), store::Error> {
        let _running = self
            .0
            .gate
            .enter()
            .ok_or_else(|| store::Error::unavailable("the process is shutting down"))?;
        let (id, ttl) =
            (rand::random::<[u8; 32]>().into(), self.0.options.ttl.min(Duration::from_secs(60)));
        match within_limit(CALL_LIMIT, self.0.store.claim(id, &[], ttl)).await? {
            store::Claim::Won(mut hold) => within_limit(CALL_LIMIT, hold.release()).await,
            other => {
                Err(store::Error::unavailable(format!("an id that was never used is {other:?}")))
            }
        }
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
