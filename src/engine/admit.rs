//! The way in: does the handler run?

use actix_web::{HttpResponse, dev::ServiceRequest, web::Bytes};

use super::{
    compare::{check_credentials, is_same_request},
    context::Keyed,
    detach::has_client_gone,
    layer::Layer,
    marker::route,
    outcome::Outcome,
    refusal::Refusal,
    replay::replay,
    settings::Fallback,
    upload::without_body,
};
use crate::{
    operation::held::{Ending, Held},
    problem::Cause,
    record::{EarlierAttempt, StepList, Trace},
    store::{self, Claim, RecordId, Stored, transfer::CALL_LIMIT},
};

pub(super) enum Admission {
    /// With the steps of earlier attempts.
    Run(Held, Option<Box<StepList>>),
    /// Run without a claim: there is no key, or the app chose a fallback.
    Unprotected,
    Replay(HttpResponse),
    Refuse(Refusal),
}

pub(super) async fn admit(
    layer: &Layer,
    operation: Option<&Keyed>,
    has_entered: bool,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Admission {
    let Some(operation) = operation else {
        return Admission::Unprotected;
    };
    let (settings, id) = (&*layer.settings, operation.seal.id);
    let trace = match operation.upload.fingerprint() {
        // Callers without a scope share their ids, and one must not get a 422 for another's request.
        _ if !operation.scope.is_known() => Trace::BARE,
        Some(fingerprint) if !settings.options.key.is_fixed_by_sender() => {
            Trace::of_request(fingerprint)
        }
        _ => Trace::of_head(without_body(request, &settings.options, &operation.seal)),
    };
    let claimant = settings.claimant(id, &trace, layer.ttl(request.request()), has_client_gone);
    let claim = match has_entered {
        true => claimant.claim(&mut outcome.timing).await,
        // During a shutdown only a replay is left.
        false => {
            match Box::pin(outcome.timing.call(CALL_LIMIT, || settings.store.peek(id))).await {
                Ok(Some(Stored::Recorded(sealed))) => Ok(Claim::Recorded(sealed)),
                _ => return Admission::Refuse(Cause::StoreUnavailable.into()),
            }
        }
    };
    let admission = match claim {
        Ok(Claim::Won(hold)) => return Admission::Run(Held::new(id, hold), None),
        Ok(Claim::Busy) => return fall_back(settings.options.when_busy, Cause::InProgress, id),
        Ok(Claim::Recorded(sealed)) => (replay(layer, sealed, operation, request).await)
            .map(|reply| reply.map_or_else(Admission::Refuse, Admission::Replay)),
        Ok(Claim::Interrupted { hold, trace }) => {
            let claim = Held::new(id, hold);
            Box::pin(recover(layer, claim, trace, operation, request, outcome)).await
        }
        Err(error) => Err(error),
    };
    admission.unwrap_or_else(|error| {
        log::error!("cannot get record {id} from {}: {error}", settings.store.describe());
        fall_back(settings.options.when_store_fails, Cause::StoreUnavailable, id)
    })
}

async fn recover(
    layer: &Layer,
    claim: Held,
    trace: Bytes,
    operation: &Keyed,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Admission, store::Error> {
    let refusal = match EarlierAttempt::read(trace, &operation.seal).await {
        Ok(earlier) => match check_recovery(layer, earlier, operation, request).await {
            Ok(steps) => {
                outcome.is_recovery = true;
                return Ok(Admission::Run(claim, steps));
            }
            Err(refusal) => Ok(refusal),
        },
        Err(error) => Err(error),
    };
    claim.end(Ending::Release, &mut outcome.timing).await;
    refusal.map(Admission::Refuse)
}

/// Whether this request may take up an interrupted attempt, and with which steps.
async fn check_recovery(
    layer: &Layer,
    earlier: EarlierAttempt,
    operation: &Keyed,
    request: &mut ServiceRequest,
) -> Result<Option<Box<StepList>>, Refusal> {
    // That attempt may have been anyone's.
    if !operation.scope.is_known() {
        return Ok(None);
    }
    let (options, id) = (&layer.settings.options, operation.seal.id);
    let route = route(request.request());
    log::warn!(
        "an earlier attempt at record {id} on {route:?} failed or was interrupted; its outcome is unknown"
    );
    let (compared, steps) = match earlier {
        EarlierAttempt::Request(version, digest) => (Some((version, digest)), None),
        EarlierAttempt::Head(digest)
            if digest != without_body(request, options, &operation.seal).digest =>
        {
            return Err(Cause::KeyReused.into());
        }
        EarlierAttempt::Head(_) | EarlierAttempt::Bare => (None, None),
        EarlierAttempt::Steps(steps) => {
            check_credentials(layer, &steps.evidence(), operation, request)?;
            // An upload that may match, and that the handler has yet to read, waits for the first step.
            let is_due = operation.upload.is_whole() || steps.fingerprint.longest_match == 0;
            (
                is_due.then_some((steps.evidence().version, steps.fingerprint.digest)),
                Some(Box::new(steps)),
            )
        }
    };
    if let Some(digest) = compared
        && !is_same_request(layer, digest, None, operation, request).await?
    {
        return Err(Cause::KeyReused.into());
    }
    match options.when_interrupted {
        Fallback::Execute => Ok(steps),
        Fallback::Refuse => Err(Cause::OutcomeUnknown.into()),
    }
}

/// Refuses, unless the app would rather run the handler without a claim.
fn fall_back(fallback: Fallback, cause: Cause, id: RecordId) -> Admission {
    match !has_client_gone() && fallback.lets_run(id) {
        true => Admission::Unprotected,
        false => Admission::Refuse(cause.into()),
    }
}
