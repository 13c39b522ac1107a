use std::fmt;

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, Responder,
    body::{BoxBody, MessageBody},
    dev::Payload,
    http::{StatusCode, header::HeaderMap},
    web::Bytes,
};
use futures_util::future::LocalBoxFuture;

use super::refuse::{misuse, tell_if_unprotected};
use crate::engine::{
    context::RequestContext,
    issuer::{Issuer, ReceiptError},
};

/// Valid in every dialect, and gives no row.
const NOTHING: &str = "SELECT 1 FROM (SELECT 1) AS unprotected WHERE 1 = 0";

/// Extracts the means to commit the response's record in the handler's own transaction, with any
/// database library. A kill at any instant then leaves the handler's writes and the record, or neither.
///
/// It needs a Postgres, SQLite or MySQL store in the handler's database.
///
/// ```
/// use actix_web::{HttpResponse, Responder, Result};
/// use actix_web_idempotency::Receipt;
///
/// # struct Transaction;
/// # impl Transaction {
/// #     async fn execute(&self, _: &str) -> Result<u64> { Ok(1) }
/// #     async fn commit(self) -> Result<()> { Ok(()) }
/// # }
/// # async fn begin() -> Result<Transaction> { Ok(Transaction) }
/// async fn create_order(receipt: Receipt) -> Result<impl Responder> {
///     let transaction = begin().await?;
///     let id = transaction.execute("INSERT INTO orders DEFAULT VALUES").await?;
///     let reply = receipt.issue(HttpResponse::Created().json(id))?;
///     transaction.execute(reply.sql()).await?;
///     transaction.commit().await?;
///     Ok(reply)
/// }
/// ```
///
/// Once the statement has committed, the record stands whatever the handler does next. If it has not,
/// the handler's response is treated as any other. It is `Send`, so it can go into `web::block`.
pub struct Receipt(Option<Issuer>);

/// A response, with the statement that records it. Return it from the handler.
#[derive(Clone)]
#[must_use = "run `sql()` in the transaction, and return this from the handler"]
pub struct Issued {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
    sql: String,
}

impl Receipt {
    /// Fixes the response that every retry will get, whatever its status.
    ///
    /// Call it again if the transaction is tried again. It fails for a stream, above
    /// `max_response_size`, and before the upload has ended.
    pub fn issue(&self, response: impl Into<HttpResponse>) -> Result<Issued, ReceiptError> {
        let (mut response, body) = response.into().into_parts();
        let issued = body.try_into_bytes().map_err(|_| ReceiptError::Stream).and_then(|body| {
            let sql = match &self.0 {
                Some(issuer) => issuer.statement(response.head(), &body)?,
                None => NOTHING.to_owned(),
            };
            Ok(Issued {
                status: response.status(),
                headers: std::mem::take(response.headers_mut()),
                body,
                sql,
            })
        });
        issued.inspect_err(|error| log::error!("cannot issue a receipt: {error}"))
    }
}

impl Issued {
    /// One statement without parameters, in the store's dialect, to run just before the commit.
    ///
    /// It fails if the claim is no longer this request's, or if this is not the store's database. Do
    /// not commit then. For a request that is not protected it does nothing.
    pub fn sql(&self) -> &str {
        &self.sql
    }
}

impl FromRequest for Receipt {
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let context = RequestContext::of(&request);
            tell_if_unprotected("Receipt", context.as_deref(), &request);
            let Some(context) = context else {
                return Ok(Self(None));
            };
            let store = &context.settings.store;
            if !context.settings.traits.is_sql {
                let cause =
                    "it needs a PostgresStore, SqliteStore or MySqlStore in the handler's database";
                return Err(misuse("Receipt", format!("{cause}, not {}", store.describe())));
            }
            Ok(Self(Issuer::of(&context, &request).await))
        })
    }
}

impl From<Issued> for HttpResponse {
    fn from(issued: Issued) -> Self {
        let mut response = Self::with_body(issued.status, issued.body.boxed());
        *response.headers_mut() = issued.headers;
        response
    }
}

impl Responder for Issued {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        self.into()
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("is_protected", &self.0.is_some()).finish()
    }
}

impl fmt::Debug for Issued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Issued").field("status", &self.status).finish_non_exhaustive()
    }
}
