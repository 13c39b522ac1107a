//! `Idempotent` as middleware.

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
use crate::engine::{Idempotent, Position, Visit};

impl<S, B> Transform<S, ServiceRequest> for Idempotent
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Transform = IdempotentService<S>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        let (service, marker) = (Rc::new(service), *self);
        ready(Ok(IdempotentService { service, marker }))
    }
}

pub struct IdempotentService<S> {
    service: Rc<S>,
    marker: Idempotent,
}

impl<S, B> Service<ServiceRequest> for IdempotentService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Future = Passage<S::Future>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let Some(outer) = Visit::of(&request) else {
            return Passage::Straight { future: self.service.call(request) };
        };
        let may_have_key = outer.settings.options.key.may_find(request.head());
        let position = Position {
            settings: Rc::clone(&outer.settings),
            marker: Some(self.marker),
            outer: Some(outer),
        };
        Passage::through_engine(&self.service, request, position, may_have_key)
    }
}
