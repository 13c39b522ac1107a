//! Claim, wait, run, record: once, for both spellings of the marker and every store.
//!
//! [`serve`] is a request's whole path. `admit` decides whether the handler runs, `judge` what
//! becomes of its response, and `settle` carries that out.

mod admit;
mod attempt;
mod capture;
mod claim;
pub(crate) mod detach;
mod holders;
mod judge;
mod limit;
mod mark;
mod outcome;
mod replay;
mod scope;
mod settings;
mod settle;
mod upload;
mod visit;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod work;

use std::rc::Rc;

use actix_web::{
    Error, HttpResponse,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};

use self::attempt::Attempt;
pub(crate) use self::{
    judge::route,
    limit::within_limit,
    scope::ScopeSource,
    settings::{KeySource, Options, Settings, refusal, takes_part},
    visit::{Position, Visit},
};
pub use self::{
    mark::{Disposition, Idempotent, IntoTtl},
    outcome::{Outcome, OutcomeKind},
    scope::Caller,
    settings::Fallback,
};
use crate::problem::{Cause, Problem};

/// A response that the engine gives in the handler's place.
enum Answer {
    Replay(HttpResponse),
    Declined(Reason),
}

pub(crate) enum Reason {
    Refusal(Cause),
    /// The upload or the app's scope extractor failed.
    Failure(Error),
}

pub(crate) fn serve<S, B>(
    position: Position,
    mut request: ServiceRequest,
    service: Rc<S>,
) -> impl Future<Output = Result<ServiceResponse, Error>>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    // The steps borrow their state and box their rare paths, to keep this future small: it is
    // allocated and copied for every keyed request.
    let mut attempt = Attempt::new(position);
    async move {
        match attempt.admit(&mut request).await {
            Ok(()) => {}
            Err(Answer::Replay(mut response)) => {
                attempt.outcome.kind = OutcomeKind::Replayed;
                attempt.report(Some(&mut response));
                return Ok(request.into_response(response));
            }
            Err(Answer::Declined(reason)) => {
                let settings = Some(&*attempt.position.settings);
                return Ok(Box::pin(decline(settings, request, reason, attempt.outcome)).await);
            }
        }
        let mut result = service.call(request).await.map(ServiceResponse::map_into_boxed_body);
        attempt.settle(&mut result).await;
        result
    }
}

/// Answers a request whose handler does not run, in a way that no position records.
pub(crate) async fn decline(
    settings: Option<&Settings>,
    mut request: ServiceRequest,
    reason: Reason,
    mut outcome: Outcome,
) -> ServiceResponse {
    let mut response;
    (response, outcome.kind) = match reason {
        Reason::Failure(error) => (HttpResponse::from_error(error), OutcomeKind::Failed),
        Reason::Refusal(cause) => {
            let problem = Problem { cause, record_id: outcome.record_id };
            (refusal(settings, &problem, request.request()), OutcomeKind::Refused(problem.code()))
        }
    };
    response.extensions_mut().insert(Disposition::Release);
    outcome.report(settings, Some(&mut response));
    upload::discard(&mut request).await;
    request.into_response(response)
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Self {
        Self::Refusal(cause)
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}

impl<T: Into<Reason>> From<T> for Answer {
    fn from(reason: T) -> Self {
        Self::Declined(reason.into())
    }
}
