//! What `RequireKey` does.

use std::rc::Rc;

use actix_web::{
    Error, HttpMessage,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
};

use super::{
    context::RequestContext,
    identify::read_key,
    key_source::{KeySource, takes_part},
    marker::{Idempotent, KeyRequired},
    outcome::Outcome,
    refusal::{Refusal, refuse},
    route::Route,
};
use crate::problem::Cause;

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
    // On a marked route no other claim follows, so a login that works at a second try is too late.
    if let Some(operation) = &context.operation
        && Idempotent::find(context.marker, request.request()).is_some()
        && let Some(error) = operation.scope.refusal.take()
    {
        return Err(error.into());
    }
    let scope = context.settings.scope.find(request.request()).await?;
    if scope.is_known() { Ok(()) } else { Err(Refusal::for_want_of(&scope, request.request())) }
}
