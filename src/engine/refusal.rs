//! The one way to answer a request whose handler does not run.

use actix_web::{
    Error, HttpRequest, HttpResponse, ResponseError,
    dev::{ServiceRequest, ServiceResponse},
};

use super::{
    marker::{Disposition, route},
    outcome::{Outcome, OutcomeKind},
    scope::Scope,
    settings::Settings,
    upload,
};
use crate::{
    problem::{Cause, Problem},
    store::RecordId,
};

pub(crate) enum Refusal {
    Problem(Cause),
    /// The upload or the app's scope extractor failed.
    Failure(Error),
}

impl Refusal {
    /// For a request under `RequireKey` whose caller is not known.
    pub(super) fn for_want_of(scope: &Scope, request: &HttpRequest) -> Self {
        scope.refusal.take().map(Self::Failure).unwrap_or_else(|| {
            log::warn!(
                "`RequireKey` refused a request without a scope on {:?}. If the caller is logged \
                 in, wrap authentication after `RequireKey` and `Idempotency`, so that it runs first",
                route(request)
            );
            Cause::NoScope.into()
        })
    }

    /// In the app's own shape, if it has one. No layer records it.
    pub(crate) fn respond(
        self,
        settings: Option<&Settings>,
        record_id: Option<RecordId>,
        request: &HttpRequest,
    ) -> HttpResponse {
        let reshape = settings.and_then(|settings| settings.options.error_handler.as_ref());
        let mut response = match self {
            Self::Failure(error) => HttpResponse::from_error(error),
            Self::Problem(cause) => {
                let problem = Problem { cause, record_id };
                let mut response = match reshape {
                    Some(reshape) => reshape(&problem, request),
                    None => problem.error_response(),
                };
                problem.add_headers(&mut response);
                response
            }
        };
        response.extensions_mut().insert(Disposition::Release);
        response
    }
}

pub(crate) async fn refuse(
    settings: Option<&Settings>,
    mut request: ServiceRequest,
    refusal: Refusal,
    outcome: Outcome,
) -> ServiceResponse {
    let outcome = outcome.of_kind(match &refusal {
        Refusal::Problem(cause) => OutcomeKind::Refused(cause.status_and_code().1),
        Refusal::Failure(_) => OutcomeKind::Failed,
    });
    let mut response = refusal.respond(settings, outcome.record_id, request.request());
    match settings {
        Some(settings) => settings.report(outcome, Some(&mut response)),
        None => {
            let status = Some(response.status());
            response.extensions_mut().insert(Outcome { status, ..outcome });
        }
    }
    upload::discard(&mut request).await;
    request.into_response(response)
}

impl From<Cause> for Refusal {
    fn from(cause: Cause) -> Self {
        Self::Problem(cause)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}
