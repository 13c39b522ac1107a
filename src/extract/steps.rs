use std::{cell::RefCell, collections::HashSet, fmt};

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, ResponseError, dev::Payload, http::StatusCode,
};
use futures_util::future::LocalBoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    key::IdempotencyKey,
    refuse::{keep_steps_and_tx_apart, tell_if_unprotected},
};
use crate::{
    digest,
    engine::{context::RequestContext, steps::StepStore},
    operation::{
        step::{Reason, Step, StepError, StepFault, decode, encode},
        step_log::Begun,
    },
    problem::{Cause, Problem},
};

/// Extracts the means to do a request's work in steps, so that a retry repeats none that has finished.
///
/// ```
/// use actix_web::{HttpResponse, Result};
/// use actix_web_idempotency::Steps;
///
/// # async fn charge(_key: &str) -> Result<String> { Ok(String::new()) }
/// # async fn send_email(_charge: &str) -> Result<()> { Ok(()) }
/// async fn checkout(steps: Steps) -> Result<HttpResponse> {
///     let charge = steps.run("charge", async |step| charge(step.key()).await).await?;
///     // If this fails, the retry gets the stored charge and comes straight here.
///     steps.run("email", async |_| send_email(&charge).await).await?;
///     Ok(HttpResponse::Created().json(charge))
/// }
/// ```
///
/// Steps end with their operation: with its record, with `forget`, or after the TTL. Once one has
/// begun, no response frees the key. Without a key or a scope they simply run.
///
/// They cannot be combined with `postgres::Tx`. Run them first, and end with a [`Receipt`](crate::Receipt).
pub struct Steps {
    store: Option<StepStore>,
    key: Option<IdempotencyKey>,
    names: RefCell<HashSet<String>>,
}

impl Steps {
    /// Runs `work`, unless an earlier attempt has finished the step of this name. Then it returns that
    /// attempt's value.
    ///
    /// The start is stored before `work` runs, and its `Ok` value before this returns. A step that failed
    /// or was cut off runs again, and [`Step::is_recovery`] tells it so. Steps may run concurrently, once
    /// the upload has ended. Each needs a name of its own.
    ///
    /// Write the closure as `async |step| ..`. If nothing in it names its error type, end it with
    /// `Ok::<_, actix_web::Error>(value)`.
    pub async fn run<T: Serialize + DeserializeOwned, E>(
        &self,
        name: impl AsRef<str>,
        work: impl AsyncFnOnce(Step) -> Result<T, E>,
    ) -> Result<T, StepError<E>> {
        let name = name.as_ref();
        let fault = |reason| StepError::fault(name, reason);
        if !self.names.borrow_mut().insert(name.to_owned()) {
            return Err(fault(Reason::RepeatedName));
        }
        let is_recovery = match &self.store {
            Some(store) => match store.begin(name).await.map_err(fault)? {
                Begun::Finished(value) => return decode(&value).map_err(fault),
                Begun::Started { is_recovery } => is_recovery,
            },
            None => self.key.as_ref().is_some_and(IdempotencyKey::is_recovery),
        };
        let key = match self.key.as_ref().filter(|key| key.has_scope()) {
            Some(key) => key.derive(name),
            None => digest::as_uuid(rand::random()),
        };
        let value = work(Step { key, is_recovery }).await.map_err(StepError::Failed)?;
        if let Some(store) = &self.store {
            store
                .finish(name, encode(&value, store.max_size()).map_err(fault)?)
                .await
                .map_err(fault)?;
        }
        Ok(value)
    }

    async fn find(request: HttpRequest) -> Result<Self, Error> {
        let mut steps = Self { store: None, key: None, names: RefCell::default() };
        let context = RequestContext::of(&request);
        tell_if_unprotected("Steps", context.as_deref(), &request);
        if let Some(context) = context {
            keep_steps_and_tx_apart(&context, "Steps")?;
            steps.store = StepStore::of(&context, &request).await;
            if context.operation.is_some() {
                steps.key = Some(IdempotencyKey::find(request).await?);
            }
        }
        Ok(steps)
    }
}

impl FromRequest for Steps {
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        Box::pin(Self::find(request.clone()))
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").field("is_protected", &self.store.is_some()).finish_non_exhaustive()
    }
}

impl StepFault {
    fn problem(&self) -> Option<Problem> {
        let cause = match self.reason {
            Reason::OtherRequest => Cause::KeyReused,
            Reason::Busy => Cause::InProgress,
            Reason::Interrupted => Cause::OutcomeUnknown,
            _ if self.is_temporary() => Cause::StoreUnavailable,
            _ => return None,
        };
        Some(Problem { cause, record_id: None })
    }
}

impl ResponseError for StepFault {
    fn status_code(&self) -> StatusCode {
        self.problem().map_or(StatusCode::INTERNAL_SERVER_ERROR, |problem| problem.status())
    }

    fn error_response(&self) -> HttpResponse {
        let hidden = || {
            HttpResponse::InternalServerError()
                .body("A step of this request could not be completed.")
        };
        self.problem().map_or_else(hidden, |problem| problem.error_response())
    }
}

impl<E: Into<Error>> From<StepError<E>> for Error {
    fn from(error: StepError<E>) -> Self {
        match error {
            StepError::Failed(error) => error.into(),
            StepError::Fault(fault) => fault.into(),
        }
    }
}
