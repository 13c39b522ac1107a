//! Claim, wait, run, record: once, for both spellings of the marker and every store.
//!
//! [`serve`] is a request's whole path. `admit` decides whether the handler runs, `settle` what
//! becomes of its response.

mod admit;
mod capture;
mod claim;
pub(crate) mod detach;
mod holders;
mod limit;
mod mark;
mod outcome;
mod replay;
mod scope;
mod settings;
mod settle;
pub(crate) mod upload;
mod visit;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) mod work;

use std::rc::Rc;

use actix_web::{
    Error, HttpResponse,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};

pub(crate) use self::{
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
pub(crate) enum Answer {
    Replay(HttpResponse),
    Refusal(Cause),
    /// The upload or the app's scope extractor failed.
    Failure(Error),
}

pub(crate) async fn serve<S, B>(
    position: Position,
    mut request: ServiceRequest,
    service: Rc<S>,
) -> Result<ServiceResponse, Error>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    if let Some(outer) = &position.outer {
        outer.hand_over().await;
    }
    let mut outcome = Outcome::new();
    match admit::admit(&position, &mut request, &mut outcome).await {
        Ok(admission) => {
            let attempt = settle::Attempt::begin(position, admission, outcome, &request);
            let result = service.call(request).await;
            attempt.settle(result.map(ServiceResponse::map_into_boxed_body)).await
        }
        Err(answer) => Ok(respond(Some(&position.settings), request, answer, outcome).await),
    }
}

/// Answers without calling the handler, for a request that never reached a position.
pub(crate) async fn answer(
    settings: Option<&Settings>,
    request: ServiceRequest,
    answer: Answer,
) -> ServiceResponse {
    respond(settings, request, answer, Outcome::new()).await
}

async fn respond(
    settings: Option<&Settings>,
    mut request: ServiceRequest,
    answer: Answer,
    mut outcome: Outcome,
) -> ServiceResponse {
    let mut response;
    (response, outcome.kind) = match answer {
        Answer::Replay(response) => (response, OutcomeKind::Replayed),
        Answer::Failure(error) => (HttpResponse::from_error(error), OutcomeKind::Failed),
        Answer::Refusal(cause) => {
            let problem = Problem { cause, record_id: outcome.record_id };
            let response = refusal(settings, &problem, request.request());
            (response, OutcomeKind::Refused(problem.code()))
        }
    };
    if outcome.kind != OutcomeKind::Replayed {
        response.extensions_mut().insert(Disposition::Release);
        Box::pin(upload::discard(&mut request)).await;
    }
    outcome.report(settings, Some(&mut response));
    request.into_response(response)
}

impl From<Cause> for Answer {
    fn from(cause: Cause) -> Self {
        Self::Refusal(cause)
    }
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}
