use std::{
    future::{Ready, ready},
    rc::Rc,
};

use actix_service::{Service, Transform, forward_ready};
use actix_web::{
    Error,
    body::MessageBody,
    dev::{ServiceRequest, ServiceResponse},
};

use super::passage::Passage;
use crate::{
    engine::{self, KeySource, Outcome, Visit, detach::Detachable, takes_part},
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

impl<S, B> Transform<S, ServiceRequest> for RequireKey
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Transform = RequireKeyService<S>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(RequireKeyService { service: Rc::new(service) }))
    }
}

pub struct RequireKeyService<S> {
    service: Rc<S>,
}

impl<S, B> Service<ServiceRequest> for RequireKeyService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Future = Passage<S::Future>;

    forward_ready!(service);

    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        let visit = Visit::of(&request);
        if !takes_part(request.method()) || visit.as_ref().is_some_and(|v| v.operation.is_some()) {
            return Passage::Straight { future: self.service.call(request) };
        }
        let service = Rc::clone(&self.service);
        let check = async move {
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
        };
        Passage::Boxed { future: Detachable::new(Box::pin(check), false) }
    }
}
