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
    marker::KeyRequired,
    outcome::Outcome,
    refusal::{Refusal, refuse},
};
use crate::problem::Cause;

/// Whether the request may pass without a closer look.
pub(crate) fn is_met(context: Option<&RequestContext>, request: &ServiceRequest) -> bool {
    request.extensions_mut().insert(KeyRequired);
    !takes_part(request.method()) || context.is_some_and(|context| context.operation.is_some())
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
            Ok(refuse(settings, request, refusal, Outcome::new()).await)
        }
    }
}

async fn look_closer(
    context: Option<&RequestContext>,
    request: &mut ServiceRequest,
) -> Result<(), Refusal> {
    let source = context.map_or(&KeySource::Standard, |context| &context.settings.options.key);
    read_key(source.look_up(request.head()), request).await?.ok_or(Cause::MissingKey)?;
    Ok(())
}
