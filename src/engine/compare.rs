//! Whether a retry is the request that came first, by the rules of the version that stored that.

use actix_web::{Error, dev::ServiceRequest};

use super::{
    context::Keyed,
    layer::Layer,
    refusal::Refusal,
    upload::{self, Upload},
};
use crate::{
    problem::Cause,
    record::{Credentials, Evidence},
    version::Version,
};

pub(super) fn check_credentials(
    layer: &Layer,
    first: &Evidence,
    retry: &Keyed,
    request: &ServiceRequest,
) -> Result<(), Refusal> {
    let (names, is_verified) =
        (&layer.settings.options.credential_headers, retry.scope.is_verified);
    let is_proved = match first.version {
        _ if layer.settings.options.is_webhook() => true,
        Version::One if is_verified || layer.marker.is_some() => {
            first.credentials == Credentials::VERIFIED
        }
        Version::One => first.credentials == names.read_as_version_1(request.headers()),
        Version::Two if first.credentials == Credentials::VERIFIED => is_verified,
        Version::Two if is_verified => {
            first.credentials.are_repeated_by(&names.read(request.headers()))
        }
        Version::Two => first.credentials.are_repeated_by(&retry.credentials),
    };
    if is_proved {
        return Ok(());
    }
    log::warn!(
        "record {}: a retry was refused, since its credentials are not the first request's. For \
         fresh credentials to replay, take the scope from the login with `scope_from`, or set \
         `credential_headers([])` behind a gateway that has authenticated",
        retry.seal.id
    );
    Err(Cause::CredentialsChanged.into())
}

/// Reads a streamed body up to `longest_match`, if there is one. Without it, such a body differs.
pub(super) async fn is_same_request(
    layer: &Layer,
    (version, digest): (Version, [u8; 16]),
    longest_match: Option<u64>,
    retry: &Keyed,
    request: &mut ServiceRequest,
) -> Result<bool, Error> {
    let by_older_rules;
    let mut upload = &retry.upload;
    if version != Version::CURRENT {
        by_older_rules =
            Box::pin(Upload::read(request, &layer.settings.options, &retry.seal, version)).await?;
        upload = &by_older_rules;
    }
    if let (None, Some(limit)) = (upload.fingerprint(), longest_match) {
        Box::pin(upload::read_up_to(request, limit)).await?;
    }
    Ok(upload.fingerprint().is_some_and(|fingerprint| fingerprint.digest == digest))
}
