//! The way in: does the handler run?

use actix_web::{HttpResponse, dev::ServiceRequest};

use super::{
    context::Keyed,
    detach::has_client_gone,
    layer::Layer,
    outcome::Outcome,
    refusal::Refusal,
    replay::replay,
    settings::{Fallback, Settings},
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
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Admission {
    let Some(operation) = operation else {
        return Admission::Unprotected;
    };
    let (settings, id) = (&*layer.settings, operation.seal.id);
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
        Ok(Claim::Recorded(sealed)) => (replay(sealed, operation, request).await)
            .map(|reply| reply.map_or_else(Admission::Refuse, Admission::Replay)),
        Ok(Claim::Interrupted { hold, trace: earlier }) => {
            Box::pin(recover(Held::new(id, hold), trace.follows(&earlier), settings, outcome)).await
        }
        Err(error) => Err(error),
    };
    admission.unwrap_or_else(|error| {
        log::error!("cannot ask {} for record {id}: {error}", settings.store.describe());
        fall_back(settings.options.when_store_fails, Cause::StoreUnavailable, id)
    })
}

async fn recover(
    claim: Held,
    is_same_request: Result<bool, store::Error>,
    settings: &Settings,
    outcome: &mut Outcome,
) -> Result<Admission, store::Error> {
    log::warn!(
        "an earlier attempt at record {} was interrupted; its outcome is unknown",
        claim.id()
    );
    let cause = match is_same_request {
        Ok(true) if settings.options.when_interrupted == Fallback::Execute => {
            outcome.is_recovery = true;
            return Ok(Admission::Run(claim));
        }
        Ok(true) => Ok(Cause::OutcomeUnknown),
        Ok(false) => Ok(Cause::KeyReused),
        Err(error) => Err(error),
    };
    claim.end(Ending::Release, &mut outcome.timing).await;
    Ok(Admission::Refuse(cause?.into()))
}

/// Refuses, unless the app would rather run the handler without a claim.
fn fall_back(fallback: Fallback, cause: Cause, id: RecordId) -> Admission {
    if fallback == Fallback::Refuse || has_client_gone() {
        return Admission::Refuse(cause.into());
    }
    log::warn!("running record {id} without protection, as configured");
    Admission::Unprotected
}
