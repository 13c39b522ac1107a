//! What `RequireKey` does.

use std::rc::Rc;

use actix_web::{
    Error, HttpMessage,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};

use super::{
    context::{Keyed, RequestContext},
    identify::read_key,
    key_source::{KeySource, takes_part},
    marker::{Idempotent, KeyRequired},
    outcome::Outcome,
    refusal::{Refusal, refuse},
    route::Route,
};
use crate::{
    operation::limit::within_limit,
    problem::Cause,
    store::{self, transfer::CALL_LIMIT},
};

/// Whether the request may pass without a closer look.
pub(crate) fn is_met(context: Option<&RequestContext>, request: &ServiceRequest) -> bool {
    request.extensions_mut().insert(KeyRequired);
    let operation = context.and_then(|context| context.operation.as_ref());
    !takes_part(request.method()) || operation.is_some_and(|operation| operation.scope.is_known())
}

pub(crate) async fn check<B: MessageBody + 'static>(
    context: Option<Rc<RequestContext>>,
    mut request: ServiceRequest,
    service: Rc<impl Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>>,
) -> Result<ServiceResponse, Error> {
    match look_closer(context.as_deref(), &mut request).await {
        Ok(()) => service.call(request).await.map(ServiceResponse::map_into_boxed_body),
        Err(refusal) => {
            // This is the request's one outcome.
            context.iter().for_each(|context| context.is_handed_over.set(true));
            let settings = context.as_ref().map(|context| &*context.settings);
            let outcome =
                Outcome { route: Route::of(request.request()), ..Outcome::new(request.method()) };
            Ok(refuse(settings, request, refusal, outcome).await)
        }
    }
}

async fn look_closer(
    context: Option<&RequestContext>,
    request: &mut ServiceRequest,
) -> Result<(), Refusal> {
    let source = context.map_or(&KeySource::Standard, |context| &context.settings.options.key);
    read_key(source.look_up(request.head()), request).await?.ok_or(Cause::MissingKey)?;
    // Otherwise a layer further in sees `KeyRequired`, and checks the scope.
    let Some(context) =
        context.filter(|context| context.settings.options.claims_at(context.marker))
    else {
        return Ok(());
    };
    // A login that works at a second try is too late, unless a layer further in makes the claim.
    let refused = context
        .operation
        .as_ref()
        .and_then(|operation| Some((operation, operation.scope.refusal.take()?)));
    let is_marked = Idempotent::find(context.marker, request.request()).is_some();
    let scope = context.settings.scope.find(request.request()).await?;
    if let Some((operation, error)) = refused
        && (is_marked || may_have_run(context, operation, &scope.name, request).await)
    {
        return Err(error.into());
    }
    if scope.is_known() { Ok(()) } else { Err(Refusal::for_want_of(&scope, request.request())) }
}

/// Whether this caller's key is known to the layer that took the request for a guest's.
async fn may_have_run(
    context: &RequestContext,
    guest: &Keyed,
    scope: &str,
    request: &ServiceRequest,
) -> bool {
    let route = Route::of(request.request()).map_or(request.path(), |route| &route.nameless);
    let id = guest.key.record_id(guest.place, scope, request.method().as_str(), route);
    let stored = within_limit(CALL_LIMIT, context.settings.store.peek(id)).await;
    !scope.is_empty() && !matches!(stored, Ok(None) | Err(store::Error::Unsupported(_)))
}
