//! Works out which operation a request is: its key, scope, id and fingerprint.

use actix_web::{HttpMessage, dev::ServiceRequest};

use super::{
    context::Keyed,
    key_source::Lookup,
    layer::Layer,
    marker::{KeyRequired, route},
    outcome::Outcome,
    refusal::Refusal,
    scope::Scope,
    upload::{self, Upload},
};
use crate::{key::Key, problem::Cause, record::Credentials, version::Version};

/// `None` for a request without a key.
pub(super) async fn identify(
    layer: &Layer,
    lookup: Lookup,
    request: &mut ServiceRequest,
    outcome: &mut Outcome,
) -> Result<Option<Keyed>, Refusal> {
    let (settings, options) = (&*layer.settings, &layer.settings.options);
    outcome.route = layer.route;
    let is_in_body = matches!(lookup, Lookup::InBody(_));
    let Some(key) = read_key(lookup, request).await? else {
        if is_in_body && options.is_webhook() {
            log::warn!("no event id was found in a delivery to {:?}", route(request.request()));
        }
        return Ok(None);
    };
    let scope = settings.scope.find(request.request()).await?;
    if !scope.is_known() {
        check_guest(layer, &scope, request)?;
    }

    let route = outcome.route.map_or(request.path(), |route| &route.nameless);
    let id = key.record_id(layer.place(), &scope.name, request.method().as_str(), route);
    outcome.record_id = Some(id);
    let seal = settings.seal(id, &scope.name, key.as_bytes());
    let upload = Upload::read(request, options, &seal, Version::CURRENT).await?;
    let credentials = match scope.is_verified || options.is_webhook() {
        true => Credentials::VERIFIED,
        false => options.credential_headers.read(request.headers()),
    };
    Ok(Some(Keyed { key, place: layer.place(), scope, seal, upload, credentials }))
}

/// A request without a scope goes on, unless its route is known to need one.
fn check_guest(layer: &Layer, scope: &Scope, request: &ServiceRequest) -> Result<(), Refusal> {
    if request.extensions().contains::<KeyRequired>() {
        return Err(Refusal::for_want_of(scope, request.request()));
    }
    let refusal = layer.marker.and_then(|_| scope.refusal.take());
    refusal.map_or(Ok(()), |error| Err(error.into()))
}

pub(super) async fn read_key(
    lookup: Lookup,
    request: &mut ServiceRequest,
) -> Result<Option<Key>, Refusal> {
    let key = match lookup {
        Lookup::Absent => None,
        Lookup::Found(key) => Some(key),
        Lookup::InBody(find) => {
            let start = Box::pin(upload::peek(request)).await?;
            find(request.request(), start.first_mebibyte()).map(Key::from_text)
        }
    };
    Ok(key.transpose().map_err(Cause::InvalidKey)?)
}
