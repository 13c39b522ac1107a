//! The way in: does the handler run?

use actix_web::{HttpResponse, dev::ServiceRequest};

use super::{
    compare::is_same_request, context::Keyed, detach::has_client_gone, layer::Layer,
    outcome::Outcome, refusal::Refusal, replay::replay, settings::Fallback,
};
use crate::{
    operation::{
        claim::Claimant,
        held::{Ending, Held},
    },
    problem::Cause,
    record::Trace,
    store::{self, Claim, RecordId},
};

pub(super) enum Admission {
    Run(Held),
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
    if !has_entered {
        return Admission::Refuse(Cause::StoreUnavailable.into());
    }
    // Callers without a scope share their ids, and one must not get a 422 for another's body.
    let trace = Trace::new(operation.upload.fingerprint().filter(|_| operation.scope.is_known()));
    let claimant = Claimant {
        store: &*settings.store,
        id,
        trace: trace.as_bytes(),
        ttl: layer.ttl(request.request()),
        wait: settings.options.wait,
        has_given_up: has_client_gone,
    };
    let admission = match claimant.claim(&mut outcome.timing).await {
        Ok(Claim::Won(hold)) => return Admission::Run(Held::new(id, hold)),
        Ok(Claim::Busy) => return fall_back(settings.options.when_busy, Cause::InProgress, id),
        Ok(Claim::Recorded(sealed)) => (replay(layer, sealed, operation, request).await)
            .map(|reply| reply.map_or_else(Admission::Refuse, Admission::Replay)),
        Ok(Claim::Interrupted { hold, trace }) => {
            let claim = Held::new(id, hold);
            match Box::pin(objection(layer, &trace, operation, request)).await.transpose() {
                None => {
                    outcome.is_recovery = true;
                    return Admission::Run(claim);
                }
                Some(refusal) => {
                    Box::pin(claim.end(Ending::Release, &mut outcome.timing)).await;
                    refusal.map(Admission::Refuse)
                }
            }
        }
        Err(error) => Err(error),
    };
    admission.unwrap_or_else(|error| {
        log::error!("cannot get record {id} from {}: {error}", settings.store.describe());
        fall_back(settings.options.when_store_fails, Cause::StoreUnavailable, id)
    })
}

/// Why this request may not take up an interrupted attempt, if there is a reason.
async fn objection(
    layer: &Layer,
    trace: &[u8],
    operation: &Keyed,
    request: &mut ServiceRequest,
) -> Result<Option<Refusal>, store::Error> {
    let (options, (version, digest)) = (&layer.settings.options, Trace::read(trace)?);
    // That attempt may have been anyone's.
    if !operation.scope.is_known() {
        return Ok(None);
    }
    log::warn!(
        "an earlier attempt at record {} was interrupted; its outcome is unknown",
        operation.seal.id
    );
    if let Some(digest) = digest.filter(|_| !options.key.is_fixed_by_sender()) {
        match is_same_request(layer, (version, digest), None, operation, request).await {
            Ok(true) => {}
            Ok(false) => return Ok(Some(Cause::KeyReused.into())),
            Err(error) => return Ok(Some(error.into())),
        }
    }
    Ok((options.when_interrupted == Fallback::Refuse).then(|| Cause::OutcomeUnknown.into()))
}

/// Refuses, unless the app would rather run the handler without a claim.
fn fall_back(fallback: Fallback, cause: Cause, id: RecordId) -> Admission {
    if fallback == Fallback::Refuse || has_client_gone() {
        return Admission::Refuse(cause.into());
    }
    log::warn!("running record {id} without protection, as configured");
    Admission::Unprotected
}
