//! The way in: does the handler run?

use actix_web::dev::ServiceRequest;

use super::{
    Answer, Fallback, Outcome, Position, Settings,
    claim::{self, Claimed},
    detach, replay,
    upload::Upload,
    visit::Operation,
};
use crate::{
    problem::Cause,
    record::{Credentials, Seal},
    store::{Claim, Error, RecordId},
};

/// A request that goes on to the handler. Without a key, all is `None`.
#[derive(Default)]
pub(super) struct Admission {
    pub(super) operation: Option<Operation>,
    pub(super) evidence: Option<Evidence>,
    /// `None` with a key means unprotected, by a fallback.
    pub(super) claim: Option<Claimed>,
}

/// What a record is written with, and a retry is checked against.
pub(super) struct Evidence {
    pub(super) seal: Seal,
    pub(super) upload: Upload,
    pub(super) credentials: Credentials,
}

/// Why a keyed request does not get a claim.
pub(super) enum Stop {
    Answer(Answer),
    Busy,
    StoreFailed(Error),
}

pub(super) async fn admit(
    position: &Position,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Admission, Answer> {
    let (settings, options) = (&*position.settings, &position.settings.options);
    if !position.claims() {
        return Ok(Admission::default());
    }
    let Some(key) = options.key.find(request).await? else {
        return Ok(Admission::default());
    };
    let scope = settings.scope.find(request.request()).await?;
    let id = key.record_id(position.space(), &scope.name, request.request());
    outcome.record_id = Some(id);

    let evidence = Evidence {
        upload: Upload::read(request, options).await?,
        seal: Seal::new(id, &scope.name, &key),
        // A marker runs after the guards, which have seen this request's own credentials.
        credentials: if scope.is_authenticated || position.marker.is_some() {
            Credentials::Unbound
        } else {
            Credentials::of(request.headers(), &options.credential_headers)
        },
    };
    let claim = match claim(settings, &evidence, request, outcome).await {
        Ok(claim) => Some(claim),
        Err(Stop::Answer(answer)) => return Err(answer),
        Err(Stop::Busy) => fall_back(options.when_busy, Cause::InProgress, id)?,
        Err(Stop::StoreFailed(error)) => {
            log::error!("the store cannot be asked for record {id}: {error}");
            fall_back(options.when_store_fails, Cause::StoreUnavailable, id)?
        }
    };
    let operation = Operation { key, scope: scope.name, is_recovery: outcome.is_recovery };
    Ok(Admission { operation: Some(operation), evidence: Some(evidence), claim })
}

async fn claim(
    settings: &Settings,
    evidence: &Evidence,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Claimed, Stop> {
    let (id, options) = (evidence.seal.id, &settings.options);
    let trace = evidence.seal.trace(evidence.upload.fingerprint().as_ref());
    let first_try = outcome.timed(|| settings.store.claim(id, trace.as_bytes(), options.ttl));
    let claim = match first_try.await? {
        Claim::Busy => {
            Box::pin(claim::wait_for_turn(settings, id, trace.as_bytes(), outcome)).await?
        }
        claim => claim,
    };
    match claim {
        Claim::Won(hold) => Ok(Claimed::new(id, hold)),
        Claim::Busy => Err(Stop::Busy),
        Claim::Recorded(sealed) => {
            let response = replay::replay(sealed, evidence, request).await?;
            Err(Stop::Answer(Answer::Replay(response)))
        }
        Claim::Interrupted { hold, trace: earlier } => {
            let claim = Claimed::new(id, hold);
            log::warn!("an earlier attempt at record {id} was interrupted; its outcome is unknown");
            let stop = match trace.follows(&earlier) {
                Ok(true) if options.when_interrupted == Fallback::Execute => {
                    outcome.is_recovery = true;
                    return Ok(claim);
                }
                Ok(true) => Cause::OutcomeUnknown.into(),
                Ok(false) => Cause::KeyReused.into(),
                Err(error) => error.into(),
            };
            claim.release(outcome).await;
            Err(stop)
        }
    }
}

/// Refuses, unless the app would rather run the handler without a claim.
fn fall_back(fallback: Fallback, cause: Cause, id: RecordId) -> Result<Option<Claimed>, Cause> {
    if fallback == Fallback::Refuse || detach::has_client_gone() {
        return Err(cause);
    }
    log::warn!("running record {id} without protection, as configured");
    Ok(None)
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::StoreFailed(error)
    }
}

impl From<Cause> for Stop {
    fn from(cause: Cause) -> Self {
        Self::Answer(cause.into())
    }
}
