//! The way out: ends the handler's transaction and the claim.

use actix_web::{Error, HttpRequest, dev::ServiceResponse, error::ErrorInternalServerError};

use super::{
    Outcome, OutcomeKind, Position,
    attempt::Attempt,
    claim::Claimed,
    detach,
    judge::{Verdict, data_marker, is_success, judge},
    work::Work,
};
use crate::store;

impl Attempt {
    pub(super) async fn settle(&mut self, result: &mut Result<ServiceResponse, Error>) {
        let Self { position, outcome, evidence, visit: Some(visit) } = self else {
            return;
        };
        let mut claim = visit.claim.take();
        let mut verdict = match (&mut *result, &visit.operation, &*evidence) {
            (Ok(response), Some(operation), Some(evidence)) if claim.is_some() => {
                judge(position, &operation.scope, evidence, response).await
            }
            (Ok(response), ..) => {
                if !visit.is_superseded.get() {
                    check_for_ignored_marker(position, response.request());
                }
                OutcomeKind::Unprotected.into()
            }
            (Err(_), ..) if claim.is_none() => OutcomeKind::Unprotected.into(),
            (Err(error), ..) if error.as_response_error().status_code().is_server_error() => {
                OutcomeKind::Unknown.into()
            }
            (Err(_), ..) => OutcomeKind::Released.into(),
        };

        if let Some(work) = visit.work.take().transpose() {
            Box::pin(end_work(work, result, &mut claim, &mut verdict, outcome)).await;
        }
        match (&mut claim, &verdict.record) {
            (None, _) => {}
            (Some(claim), None) if verdict.kind == OutcomeKind::Unknown => {
                claim.abandon(outcome).await
            }
            (Some(claim), None) => claim.release(outcome).await,
            (Some(held), Some((record, ttl))) => {
                if let Err(error) = outcome.timed(|| held.hold.complete(record.clone(), *ttl)).await
                    && let Some(claim) = claim.take()
                {
                    verdict.kind = OutcomeKind::RecordFailed;
                    detach::spawn(claim.keep_trying(record.clone(), *ttl, error));
                }
            }
        }
        drop(claim);
        outcome.kind = verdict.kind;
        self.report(result.as_mut().ok().map(ServiceResponse::response_mut));
    }
}

fn check_for_ignored_marker(position: &Position, request: &HttpRequest) {
    if !position.claims() && position.may_have_key && data_marker(request).is_some() {
        log::error!(
            "the route {:?} is not protected: `at_routes_only()` ignores `.app_data(Idempotent)`. \
             Mark it with `.wrap(Idempotent)`",
            request.match_pattern().unwrap_or_default()
        );
    }
}

/// Commits the handler's transaction under a success, with the record if there is one.
async fn end_work(
    work: Result<Box<dyn Work>, store::Error>,
    result: &mut Result<ServiceResponse, Error>,
    claim: &mut Option<Claimed>,
    verdict: &mut Verdict,
    outcome: &mut Outcome,
) {
    let Some(response) = result.as_mut().ok().filter(|response| is_success(response.status()))
    else {
        if let Ok(work) = work {
            // If this fails the connection is gone, and the server rolls back.
            let _ = outcome.timed(|| work.roll_back()).await;
        }
        return;
    };
    let completion = claim.as_mut().zip(verdict.record.as_ref());
    let completion = completion.map(|(claim, (record, ttl))| (&mut *claim.hold, &record[..], *ttl));
    let committed = match work {
        Ok(work) => outcome.timed(|| work.commit(completion)).await,
        Err(error) => Err(error),
    };
    let had_record = verdict.record.take().is_some();
    match committed {
        Ok(()) if had_record => *claim = None,
        Ok(()) => {}
        Err(error) => {
            let id = outcome.record_id.map(|id| format!(" of record {id}"));
            log::error!(
                "the commit{} failed or was not confirmed: {error}",
                id.unwrap_or_default()
            );
            *response.response_mut() =
                ErrorInternalServerError("The commit failed or was not confirmed.").into();
            // Had the commit arrived after all, the record is there and a release leaves it.
            if had_record {
                verdict.kind = OutcomeKind::Released;
            }
        }
    }
}
