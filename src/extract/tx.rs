use std::{
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    rc::Rc,
};

use actix_web::{Error, FromRequest, HttpRequest, dev::Payload};
use futures_util::future::LocalBoxFuture;
use sqlx::{PgConnection, PgTransaction};

use super::refuse::{keep_steps_and_tx_apart, misuse, refuse};
use crate::{
    engine::{
        context::RequestContext,
        transaction::{Completion, Transaction},
    },
    operation::limit::within_limit,
    problem::Cause,
    store::{self, StoreFuture, sql::postgres::transaction, transfer::CALL_LIMIT},
};

/// Extracts a transaction that commits together with the response's record. A kill at any instant
/// leaves the handler's writes and the record, or neither.
///
/// It needs an [`Idempotency`](crate::Idempotency) on a [`PostgresStore`](crate::store::PostgresStore),
/// whose pool it uses. It takes its connection once no other extractor is waiting for the body. An
/// upload that stalls for 30 s after that is broken off.
///
/// | The handler | Its writes | The client gets |
/// | --- | --- | --- |
/// | answers 2xx or 3xx | commit, with the record if the response is recorded | the response |
/// | answers 4xx or 5xx | roll back; a 4xx is then recorded on its own | the response |
/// | panics | roll back | no response |
/// | lost its lease, or the commit fails | roll back | 500; the retry is a recovery |
/// | gets no answer to the commit | commit with the record, or roll back | 500; a retry finds out |
///
/// ```
/// use actix_web::{HttpResponse, Result, error::ErrorInternalServerError};
/// use actix_web_idempotency::postgres::Tx;
///
/// async fn create_order(mut tx: Tx) -> Result<HttpResponse> {
///     let id: i64 = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id")
///         .fetch_one(&mut *tx)
///         .await
///         .map_err(ErrorInternalServerError)?;
///     Ok(HttpResponse::Created().json(id))
/// }
/// ```
///
/// Do not commit it or roll it back yourself, and do not move it into a task that outlives the handler.
pub struct Tx {
    /// Taken only by `drop`.
    transaction: Option<PgTransaction<'static>>,
    context: Rc<RequestContext>,
}

impl Tx {
    async fn begin(
        context: Option<Rc<RequestContext>>,
        request: HttpRequest,
    ) -> Result<Self, Error> {
        let pool =
            context.as_ref().and_then(|context| transaction::pool_of(&*context.settings.store));
        let (Some(pool), Some(context)) = (pool.cloned(), context) else {
            return Err(misuse(
                "Tx",
                "wrap the app in an `Idempotency` whose store is a `PostgresStore`",
            ));
        };

        keep_steps_and_tx_apart(&context, "Tx")?;
        if let Some(reading) = context.reading.get() {
            reading.make_way_for_transaction().await;
        }
        let earlier = context.transaction.take().map_err(|error| misuse("Tx", error))?;
        let earlier = earlier.and_then(|work| (work as Box<dyn Any>).downcast().ok());
        // From here on, a drop puts the slot in order.
        let mut tx = Self { transaction: earlier.map(|transaction| *transaction), context };
        if tx.transaction.is_none() {
            let begin = Box::pin(async { pool.begin().await.map_err(store::Error::unavailable) });
            tx.transaction = Some(within_limit(CALL_LIMIT, begin).await.map_err(|error| {
                log::error!("cannot begin a transaction: {error}");
                refuse(Some(&tx.context), Cause::StoreUnavailable, &request)
            })?);
        }
        Ok(tx)
    }
}

impl FromRequest for Tx {
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        Box::pin(Self::begin(RequestContext::of(request), request.clone()))
    }
}

const PRESENT: &str = "a `Tx` has its transaction until it is dropped";

impl Deref for Tx {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.transaction.as_ref().expect(PRESENT)
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.transaction.as_mut().expect(PRESENT)
    }
}

impl Drop for Tx {
    fn drop(&mut self) {
        let work = self.transaction.take().map(|transaction| Box::new(transaction) as _);
        self.context.transaction.put_back(work);
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

impl Transaction for PgTransaction<'static> {
    fn commit<'a>(self: Box<Self>, completion: Option<Completion<'a>>) -> StoreFuture<'a, ()> {
        Box::pin(transaction::commit(*self, completion))
    }

    fn roll_back(self: Box<Self>) -> StoreFuture<'static, ()> {
        Box::pin(async { self.rollback().await.map_err(store::Error::unavailable) })
    }
}
