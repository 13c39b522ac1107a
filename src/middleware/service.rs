//! The one actix service behind all of the crate's middleware, and its future.

use std::{
    cell::Cell,
    future::{Ready, ready},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use actix_service::{Service, forward_ready};
use actix_web::{
    Error,
    body::MessageBody,
    dev::{ServiceRequest, ServiceResponse},
};
use pin_project_lite::pin_project;

use super::{outer::Outer, require_key};
use crate::engine::{self, Idempotent, KeySource, Position, Visit, detach::Detachable};

pub struct Middleware<S> {
    service: Rc<S>,
    role: Role,
    has_complained: Cell<bool>,
}

impl<S> Middleware<S> {
    /// An `Idempotency` further out would have left a visit in a request with a key.
    fn check_for_missing_wrap(&self, request: &ServiceRequest) {
        if KeySource::STANDARD.may_find(request.head()) && !self.has_complained.replace(true) {
            let route = engine::route(request.request());
            log::error!(
                "the route {route:?} is not protected: no `Idempotency` is wrapped around it"
            );
        }
    }
}

pub(super) enum Role {
    Outer(Outer),
    Marker(Idempotent),
    RequireKey,
}

/// What `Transform::new_transform` returns.
pub(super) type Started<S> = Ready<Result<Middleware<S>, ()>>;

impl Role {
    pub(super) fn around<S>(self, service: S) -> Started<S> {
        ready(Ok(Middleware {
            service: Rc::new(service),
            role: self,
            has_complained: Cell::new(false),
        }))
    }
}

/// Implements `Transform` for a type, given how it starts around a service.
macro_rules! transform {
    (impl$(<$generic:ident: $bound:path>)? for $type:ty, |$this:ident, $service:ident| $start:expr) => {
        impl<S, B $(, $generic: $bound)?> actix_service::Transform<S, actix_web::dev::ServiceRequest> for $type
        where
            S: actix_service::Service<
                    actix_web::dev::ServiceRequest,
                    Response = actix_web::dev::ServiceResponse<B>,
                    Error = actix_web::Error,
                > + 'static,
            B: actix_web::body::MessageBody + 'static,
        {
            type Response = actix_web::dev::ServiceResponse;
            type Error = actix_web::Error;
            type Transform = super::service::Middleware<S>;
            type InitError = ();
            type Future = super::service::Started<S>;

            fn new_transform(&self, $service: S) -> Self::Future {
                let $this = self;
                $start
            }
        }
    };
}
pub(super) use transform;

transform!(impl for Idempotent, |marker, service| Role::Marker(*marker).around(service));

impl<S, B> Service<ServiceRequest> for Middleware<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    /// Not an `EitherBody`, so that middleware further out that names `BoxBody` still compiles.
    type Response = ServiceResponse;
    type Error = Error;
    type Future = Passage<S::Future>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let visit = Visit::of(&request);
        if visit.is_none() && !matches!(self.role, Role::Outer(_)) {
            self.check_for_missing_wrap(&request);
        }
        let position = match &self.role {
            Role::Outer(outer) => outer.position(request.head(), visit),
            Role::Marker(marker) => {
                visit.map(|outer| Position::at_marker(*marker, outer, request.head()))
            }
            Role::RequireKey if require_key::is_met(request.head(), visit.as_deref()) => None,
            Role::RequireKey => {
                let check = require_key::check(visit, request, Rc::clone(&self.service));
                return Passage::Boxed { future: Detachable::new(Box::pin(check), false) };
            }
        };
        let Some(position) = position else {
            return Passage::Straight { future: self.service.call(request) };
        };
        let outlives_client = position.claims() && position.may_have_key;
        let future = Box::pin(engine::serve(position, request, Rc::clone(&self.service)));
        Passage::Boxed { future: Detachable::new(future, outlives_client) }
    }
}

pin_project! {
    #[project = Projection]
    pub enum Passage<F> {
        /// Past the engine, with nothing allocated.
        Straight { #[pin] future: F },
        Boxed { future: Detachable<Result<ServiceResponse, Error>> },
    }
}

impl<F, B> Future for Passage<F>
where
    F: Future<Output = Result<ServiceResponse<B>, Error>>,
    B: MessageBody + 'static,
{
    type Output = Result<ServiceResponse, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project() {
            Projection::Straight { future } => {
                future.poll(cx).map_ok(ServiceResponse::map_into_boxed_body)
            }
            Projection::Boxed { future } => Pin::new(future).poll(cx),
        }
    }
}
