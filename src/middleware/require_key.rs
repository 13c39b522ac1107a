use std::rc::Rc;

use actix_web::{
    Error,
    body::MessageBody,
    dev::{RequestHead, Service, ServiceRequest, ServiceResponse},
};

use super::service::{Role, transform};
use crate::{
    engine::{self, KeySource, Outcome, Visit, takes_part},
    problem::Cause,
};

/// Answers a POST, PUT, PATCH or DELETE without a key with 400 `missing_key`.
///
/// It does not mark the route; use it beside [`Idempotent`](struct@crate::Idempotent):
///
/// ```
/// use actix_web::{HttpResponse, web};
/// use actix_web_idempotency::{Idempotent, RequireKey};
///
/// web::resource("/payments").app_data(Idempotent).wrap(RequireKey).post(HttpResponse::Created);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct RequireKey;

transform!(impl for RequireKey, |_this, service| Role::RequireKey.around(service));

/// Whether the request may pass without a closer look.
pub(super) fn is_met(head: &RequestHead, visit: Option<&Visit>) -> bool {
    visit.inspect(|visit| visit.expects_marker.set(true));
    !takes_part(&head.method) || visit.is_some_and(|visit| visit.operation.is_some())
}

pub(super) async fn check<B: MessageBody + 'static>(
    visit: Option<Rc<Visit>>,
    mut request: ServiceRequest,
    service: Rc<impl Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>>,
) -> Result<ServiceResponse, Error> {
    let (settings, standard) = (visit.as_ref().map(|v| &*v.settings), KeySource::STANDARD);
    let source = settings.map_or(&standard, |settings| &settings.options.key);
    let reason = match source.find(&mut request).await {
        Ok(Some(_)) => {
            return service.call(request).await.map(ServiceResponse::map_into_boxed_body);
        }
        Ok(None) => Cause::MissingKey.into(),
        Err(reason) => reason,
    };
    Ok(engine::decline(settings, request, reason, Outcome::new()).await)
}
