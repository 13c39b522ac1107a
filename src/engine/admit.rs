//! The way in: does the handler run?

use actix_web::dev::ServiceRequest;

use super::{
    Answer, Fallback, Outcome, Position,
    attempt::{Attempt, Evidence},
    claim::{self, Claimed},
    detach, replay,
    scope::Scope,
    upload::Upload,
    visit::Operation,
};
use crate::{
    key::Key,
    problem::Cause,
    record::{Credentials, Seal, Trace},
    store::{Claim, Error, RecordId},
};

/// Why a keyed request does not get a claim.
pub(super) enum Stop {
    Answer(Answer),
    Busy,
    StoreFailed(Error),
}

impl Attempt {
    /// `Ok` sends the request on to the handler.
    pub(super) async fn admit(&mut self, request: &mut ServiceRequest) -> Result<(), Answer> {
        let Self { position, outcome, evidence, .. } = self;
        let (settings, options) = (&*position.settings, &position.settings.options);
        if let Some(outer) = &position.outer {
            outer.hand_over(outcome).await;
        }
        let Some(key) = position.find_key(request).await? else {
            self.enter(request, None, None);
            return Ok(());
        };
        let scope = settings.scope.find(request.request()).await.inspect_err(|_| {
            log::warn!("the `scope_from` extractor failed with a 5xx; for `ReqData`, use `scope`");
        })?;
        let evidence = &*evidence.insert(gather(position, &key, &scope, request, outcome).await?);

        let id = &evidence.seal.id;
        let claim = match claim(position, &scope, evidence, request, outcome).await {
            Ok(claim) => Some(claim),
            Err(Stop::Answer(answer)) => return Err(answer),
            Err(Stop::Busy) => fall_back(options.when_busy, Cause::InProgress, id)?,
            Err(Stop::StoreFailed(error)) => {
                log::error!("cannot ask {} for record {id}: {error}", settings.store.describe());
                fall_back(options.when_store_fails, Cause::StoreUnavailable, id)?
            }
        };
        let operation = Operation { key, scope: scope.name, is_recovery: outcome.is_recovery };
        self.enter(request, Some(operation), claim);
        Ok(())
    }
}

async fn gather(
    position: &Position,
    key: &Key,
    scope: &Scope,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Evidence, actix_web::Error> {
    let options = &position.settings.options;
    let id = key.record_id(position.space(), &scope.name, request.request());
    outcome.record_id = Some(id);
    let seal = Seal::new(id, &scope.name, key);
    let upload = Upload::read(request, options, seal.fingerprint_key()).await?;
    // A marker runs after the guards, which have seen this request's own credentials.
    let credentials = if scope.is_authenticated || position.marker.is_some() {
        Credentials::Unbound
    } else {
        Credentials::of(request.headers(), &options.credential_headers)
    };
    Ok(Evidence { seal, upload, credentials })
}

async fn claim(
    position: &Position,
    scope: &Scope,
    evidence: &Evidence,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Claimed, Stop> {
    let (settings, options) = (&*position.settings, &position.settings.options);
    let (id, ttl) = (evidence.seal.id, position.ttl(request.request()));
    // Callers without a scope share their ids, and one must not get a 422 for another's body.
    let trace = Trace::new(evidence.upload.fingerprint().filter(|_| !scope.name.is_empty()));
    let mut claim = outcome.timed(|| settings.store.claim(id, trace.as_bytes(), ttl)).await?;
    if let Claim::Busy = claim {
        claim =
            Box::pin(claim::wait_for_turn(settings, id, trace.as_bytes(), ttl, outcome)).await?;
    }
    match claim {
        Claim::Won(hold) => Ok(Claimed::new(id, hold)),
        Claim::Busy => Err(Stop::Busy),
        Claim::Recorded(sealed) => {
            let response = replay::replay(sealed, evidence, request).await?;
            Err(Stop::Answer(Answer::Replay(response)))
        }
        Claim::Interrupted { hold, trace: earlier } => {
            let is_same = trace.follows(&earlier);
            Box::pin(recover(Claimed::new(id, hold), is_same, options.when_interrupted, outcome))
                .await
        }
    }
}

async fn recover(
    mut claim: Claimed,
    is_same_request: Result<bool, Error>,
    fallback: Fallback,
    outcome: &mut Outcome,
) -> Result<Claimed, Stop> {
    log::warn!(
        "an earlier attempt at record {} was interrupted; its outcome is unknown",
        claim.id()
    );
    let stop = match is_same_request {
        Ok(true) if fallback == Fallback::Execute => {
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

/// Refuses, unless the app would rather run the handler without a claim.
fn fall_back(fallback: Fallback, cause: Cause, id: &RecordId) -> Result<Option<Claimed>, Cause> {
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
