//! The future of a request through any of the crate's middleware.

use std::rc::Rc;

use actix_web::{
    Error,
    body::{EitherBody, MessageBody},
    dev::{Service, ServiceRequest, ServiceResponse},
};
use futures_util::future::{Either, MapOk, TryFutureExt};

use crate::engine::{self, Position, detach::Detachable};

pub(super) type Response<B> = ServiceResponse<EitherBody<B>>;

/// Straight through, with nothing allocated, or through the engine.
pub(super) type Passage<F, B> = Either<
    MapOk<F, fn(ServiceResponse<B>) -> Response<B>>,
    MapOk<Detachable<Result<ServiceResponse, Error>>, fn(ServiceResponse) -> Response<B>>,
>;

/// The service that a middleware wraps.
pub(super) trait Inner<B>:
    Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static
{
}

impl<S, B> Inner<B> for S where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static
{
}

pub(super) fn straight<S: Inner<B>, B>(
    service: &S,
    request: ServiceRequest,
) -> Passage<S::Future, B> {
    Either::Left(service.call(request).map_ok(ServiceResponse::map_into_left_body as _))
}

pub(super) fn boxed<F, B>(
    future: impl Future<Output = Result<ServiceResponse, Error>> + 'static,
    outlives_client: bool,
) -> Passage<F, B> {
    let future = Detachable::new(future, outlives_client);
    Either::Right(future.map_ok(ServiceResponse::map_into_right_body as _))
}

pub(super) fn through_engine<S: Inner<B>, B: MessageBody + 'static>(
    service: &Rc<S>,
    request: ServiceRequest,
    position: Position,
    may_have_key: bool,
) -> Passage<S::Future, B> {
    let outlives_client = may_have_key && position.claims();
    boxed(engine::serve(position, request, Rc::clone(service)), outlives_client)
}
