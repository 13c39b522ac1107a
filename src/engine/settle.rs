//! The way out: ends the handler's transaction and the claim.

use actix_web::{Error, dev::ServiceResponse, error::ErrorInternalServerError};

use super::{
    Outcome, OutcomeKind, Position, Visit,
    attempt::Attempt,
    claim::Claimed,
    detach,
    judge::{Verdict, is_success, judge, route},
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
            (Ok(_), ..) => OutcomeKind::Unprotected.into(),
            (Err(_), ..) if claim.is_none() => OutcomeKind::Unprotected.into(),
            (Err(error), ..) if error.as_response_error().status_code().is_server_error() => {
                OutcomeKind::Unknown.into()
            }
            (Err(_), ..) => OutcomeKind::Released.into(),
        };

        if let (OutcomeKind::Unprotected, Ok(response)) = (verdict.kind, &*result)
            && position.may_have_key
            && !visit.is_superseded.get()
        {
            check_marker(position, visit, response);
        }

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

fn check_marker(position: &Position, visit: &Visit, response: &ServiceResponse) {
    let request = response.request();
    let fault = match (position.claims(), position.marker_for(request)) {
        (false, Some(_)) => "`at_routes_only()` ignores `.app_data(Idempotent)`",
        // A refusal may have come before the marker was reached.
        (_, None) if visit.expects_marker.get() && is_success(response.status()) => {
            "it has `RequireKey` but no marker"
        }
        (_, None) => return log::debug!("the route {:?} has no marker", route(request)),
        (true, Some(_)) => return,
    };
    log::error!(
        "the route {:?} is not protected: {fault}. Mark it with `.wrap(Idempotent)`",
        route(request)
    );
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
