//! The way out: turns the decision into a record, and ends the transaction and the claim.

use std::sync::atomic::Ordering::SeqCst;

use actix_web::{
    Error, HttpMessage,
    dev::ServiceResponse,
    error::ErrorInternalServerError,
    http::header::{ACCEPT_ENCODING, RETRY_AFTER},
    web::Bytes,
};

use super::{
    capture::capture,
    context::{Keyed, RequestContext},
    decide::{Facts, Source, StepProgress, decide, is_success},
    marker::{Disposition, Idempotent, KeyRequired, route},
    outcome::{Outcome, OutcomeKind},
    scope::tell_of_late_scope,
    transaction::Transaction,
};
use crate::{
    operation::{
        held::{Ending, Held},
        timing::Timing,
    },
    record::{Record, Reply},
    store::{
        self,
        transfer::{CALL_LIMIT, Room, WRITES},
    },
};

/// How a claim is about to end, and what that will be called.
pub(super) struct Plan {
    claim: Held,
    ending: Ending,
    pub(super) kind: OutcomeKind,
    /// Kept until a large record has reached the store.
    room: Room,
}

impl Plan {
    pub(super) async fn carry_out(mut self, timing: &mut Timing) -> OutcomeKind {
        let is_record = matches!(self.ending, Ending::Record(..));
        let is_confirmed = self.claim.end(self.ending, timing).await;
        if is_record && !is_confirmed {
            return OutcomeKind::RecordFailed;
        }
        self.room.succeed();
        self.kind
    }
}

/// Whether the handler's own transaction has made the record. If that cannot be told, the claim ends
/// as any other, which leaves such a record alone.
pub(super) async fn has_receipt(
    context: &RequestContext,
    claim: &mut Held,
    timing: &mut Timing,
) -> bool {
    context.has_issued.get().is_some_and(|has_issued| has_issued.load(SeqCst))
        && timing.call(CALL_LIMIT, || claim.hold.has_receipt()).await.unwrap_or(false)
}

pub(super) async fn prepare_ending(
    context: &RequestContext,
    claim: Held,
    result: &mut Result<ServiceResponse, Error>,
) -> Plan {
    let mut room = Room::default();
    let (ending, kind) = match (result, &context.operation) {
        (Ok(response), Some(operation)) => {
            of_response(context, operation, response, &mut room).await
        }
        (Ok(_), None) => (Ending::Release, OutcomeKind::Unprotected),
        (Err(error), _) => {
            let status = error.as_response_error().status_code();
            let facts = Facts {
                status,
                chosen: None,
                has_retry_after: false,
                steps: context.step_progress.get(),
                source: Source::Error,
                has_upload_ended: false,
            };
            without_record(decide(facts, &context.settings.options), facts.source)
        }
    };
    Plan { claim, ending, kind, room }
}

async fn of_response(
    context: &RequestContext,
    operation: &Keyed,
    response: &mut ServiceResponse,
    room: &mut Room,
) -> (Ending, OutcomeKind) {
    let (settings, options, id) =
        (&context.settings, &context.settings.options, &operation.seal.id);
    let marker = Idempotent::find(context.marker, response.request());
    let came_late =
        marker.is_some() && settings.scope.came_late(&operation.scope, response.request()).await;
    let mut facts = Facts {
        status: response.status(),
        chosen: response.response().extensions().get().copied(),
        has_retry_after: response.status().is_client_error()
            && response.headers().contains_key(RETRY_AFTER),
        steps: context.step_progress.get(),
        source: match marker {
            None => Source::Unmarked,
            Some(_) if came_late || operation.scope.is_known() => Source::Protected,
            Some(_) => Source::NoScope,
        },
        has_upload_ended: true,
    };
    let mut body = None;
    if decide(facts, options) == Disposition::Record {
        // Before the upload is looked at, since a streamed response may be what reads it.
        if !came_late {
            body = Some(match options.is_webhook() {
                true => Ok(Bytes::new()),
                false => capture(response.response_mut(), options.max_response_size).await,
            });
        }
        facts.has_upload_ended = operation.upload.finish().await;
        if !context.owns_steps(operation).await {
            facts.steps = StepProgress::Foreign;
        }
    }
    let decision = decide(facts, options);
    if facts.source == Source::NoScope && is_success(facts.status) {
        log::warn!(
            "record {id} on {:?}: the request has no scope, so a retry will run again. If an \
             extractor authenticates this route, name it in `scope_from`",
            route(response.request())
        );
    }
    if decision != Disposition::Record {
        return without_record(decision, facts.source);
    }

    if let Some(Ok(body)) = &body {
        // Before the record is made, so that those that wait have no copy. It must be made anyway.
        *room = WRITES.room_for(body.len()).await.unwrap_or_default();
    }
    let head = response.response().head();
    let (reply, kind) = match &body {
        Some(Ok(body)) if facts.has_upload_ended => (
            options.reply.kept(
                response.request().headers().contains_key(ACCEPT_ENCODING),
                head,
                body,
            ),
            OutcomeKind::Recorded,
        ),
        Some(body) => {
            let reason = body.as_ref().err().unwrap_or(&"came before the end of the upload");
            log::warn!("record {id}: the response {reason}, so retries get 410");
            (options.reply.not_kept(head), OutcomeKind::NotKept)
        }
        None => {
            tell_of_late_scope(*id, response.request());
            (Reply::Done, OutcomeKind::NotKept)
        }
    };
    let plain = Record { evidence: operation.evidence(), reply }.write();
    match operation.seal.close_aside(plain).await {
        Ok(sealed) => (Ending::Record(sealed, settings.ttl(marker)), kind),
        Err(error) => {
            log::error!("cannot seal record {id}: {error}");
            (Ending::Abandon, OutcomeKind::Unknown)
        }
    }
}

fn without_record(decision: Disposition, source: Source) -> (Ending, OutcomeKind) {
    match (decision, source) {
        (Disposition::Unknown, _) => (Ending::Abandon, OutcomeKind::Unknown),
        (_, Source::Unmarked | Source::NoScope) => (Ending::Release, OutcomeKind::Unprotected),
        _ => (Ending::Release, OutcomeKind::Released),
    }
}

/// Commits the handler's transaction under a success, with the record if there is one.
pub(super) async fn end_transaction(
    transaction: Result<Box<dyn Transaction>, store::Error>,
    result: &mut Result<ServiceResponse, Error>,
    planned: &mut Option<Plan>,
    outcome: &mut Outcome,
) {
    let Some(response) = result.as_mut().ok().filter(|response| is_success(response.status()))
    else {
        if let Ok(transaction) = transaction {
            // If this fails the connection is gone, and the server rolls back.
            let _ = outcome.timing.call(CALL_LIMIT, || transaction.roll_back()).await;
        }
        return;
    };
    let limit = planned.as_ref().map_or(CALL_LIMIT, |plan| plan.ending.time_limit());
    let completion = match planned {
        Some(Plan { claim, ending: Ending::Record(record, ttl), .. }) => {
            Some((&mut *claim.hold, &record[..], *ttl))
        }
        _ => None,
    };
    let has_record = completion.is_some();
    let committed = match transaction {
        Ok(transaction) => outcome.timing.call(limit, || transaction.commit(completion)).await,
        Err(error) => Err(error),
    };
    match committed {
        Ok(()) if has_record => planned.take().iter_mut().for_each(|plan| plan.room.succeed()),
        Ok(()) => {}
        Err(error) => {
            let id = outcome.record_id.map(|id| format!(" of record {id}"));
            log::error!(
                "the commit{} failed or was not confirmed: {error}",
                id.unwrap_or_default()
            );
            *response.response_mut() =
                ErrorInternalServerError("The commit failed or was not confirmed.").into();
            // Had the commit arrived after all, the record is there and stays.
            if let Some(plan) =
                planned.as_mut().filter(|plan| plan.kind != OutcomeKind::Unprotected)
            {
                (plan.ending, plan.kind) = (Ending::Abandon, OutcomeKind::Unknown);
            }
        }
    }
}

/// Tells of a route that was meant to be protected, and was not.
pub(super) fn check_marker(context: &RequestContext, response: &ServiceResponse) {
    let (request, options) = (response.request(), &context.settings.options);
    if context.is_handed_over.get()
        || !(context.operation.is_some() || options.has_key(request.head()))
    {
        return;
    }
    let fault = match Idempotent::find(context.marker, request) {
        Some(_) if options.claims_at(context.marker) => return,
        Some(_) => "`at_routes_only()` ignores `.app_data(Idempotent)`",
        // A refusal may have come before the marker was reached.
        None if request.extensions().contains::<KeyRequired>() && is_success(response.status()) => {
            "it has `RequireKey` but no marker"
        }
        None => return log::debug!("the route {:?} has no marker", route(request)),
    };
    log::error!(
        "the route {:?} is not protected: {fault}. Mark it with `.wrap(Idempotent)`",
        route(request)
    );
}
