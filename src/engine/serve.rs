//! A request's whole path.

use std::rc::Rc;

use actix_web::{
    Error,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};

use super::{
    admit::{Admission, admit},
    context::ContextGuard,
    finish::{check_marker, end_transaction, has_receipt, prepare_ending},
    identify::identify,
    key_source::Lookup,
    layer::Layer,
    outcome::{Outcome, OutcomeKind},
    refusal::refuse,
};

// Rare paths are boxed to keep this future small: it is allocated for every keyed request.
pub(crate) async fn serve<S, B>(
    layer: Layer,
    lookup: Lookup,
    mut request: ServiceRequest,
    service: Rc<S>,
) -> Result<ServiceResponse, Error>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    let (settings, mut outcome) = (&*layer.settings, Outcome::new(request.method()));
    outcome.timing.is_watched = settings.options.observe.is_some();
    let release = layer.outer.as_ref().and_then(|outer| outer.hand_over()?.release_meanwhile());

    let operation = match identify(&layer, lookup, &mut request, &mut outcome).await {
        Ok(operation) => operation,
        Err(refusal) => {
            return Ok(Box::pin(refuse(Some(settings), request, refusal, outcome)).await);
        }
    };
    let running = operation.as_ref().and_then(|_| layer.enter());
    let admission =
        admit(&layer, operation.as_ref(), running.is_some(), &mut request, &mut outcome).await;
    if let Some(release) = release {
        let _ = release.await;
    }
    let (claim, steps) = match admission {
        Admission::Run(claim, steps) => (Some(claim), steps),
        Admission::Unprotected => (None, None),
        Admission::Replay(mut response) => {
            settings.report(outcome.of_kind(OutcomeKind::Replayed), Some(&mut response));
            return Ok(request.into_response(response));
        }
        Admission::Refuse(refusal) => {
            drop(running);
            return Ok(Box::pin(refuse(Some(settings), request, refusal, outcome)).await);
        }
    };

    let mut guard =
        ContextGuard::enter(&request, layer.context(operation, claim, steps, &outcome), outcome);
    if settings.has_transactions {
        guard.context.watch_upload(&mut request);
    }
    let mut result = service.call(request).await.map(ServiceResponse::map_into_boxed_body);
    let ContextGuard { context, outcome, .. } = &mut guard;

    let mut planned = None;
    let claim = context.claim.lock().await.take();
    outcome.kind = match claim {
        None => OutcomeKind::Unprotected,
        Some(mut claim) => match has_receipt(context, &mut claim, &mut outcome.timing).await {
            true => OutcomeKind::Recorded,
            false => planned.insert(prepare_ending(context, claim, &mut result).await).kind,
        },
    };
    if let Some(transaction) = context.transaction.take().transpose() {
        Box::pin(end_transaction(transaction, &mut result, &mut planned, outcome)).await;
    }
    if let Some(planned) = planned {
        outcome.kind = planned.carry_out(&mut outcome.timing).await;
    }

    if let (OutcomeKind::Unprotected, Ok(response)) = (outcome.kind, &result) {
        check_marker(context, response);
    }
    if let Err(error) = &result {
        outcome.status = Some(error.as_response_error().status_code());
    }
    guard.report(result.as_mut().ok().map(ServiceResponse::response_mut));
    result
}
