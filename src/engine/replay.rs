//! Answers a retry from its record.

use actix_web::{
    HttpResponse,
    dev::ServiceRequest,
    http::{
        StatusCode,
        header::{HeaderValue, LOCATION},
    },
    web::Bytes,
};

use super::{
    compare::{check_credentials, is_same_request},
    context::Keyed,
    layer::Layer,
    refusal::Refusal,
};
use crate::{
    problem::Cause,
    record::{self, Evidence, Record, Reply},
    store,
};

/// Fails if the record is damaged.
pub(super) async fn replay(
    layer: &Layer,
    sealed: Bytes,
    operation: &Keyed,
    request: &mut ServiceRequest,
) -> Result<Result<HttpResponse, Refusal>, store::Error> {
    let (version, plaintext) = operation.seal.open_aside(sealed).await?;
    let record = Record::read(version, &plaintext)?;
    if !matches!(record.reply, Reply::Done)
        && let Err(refusal) = check_retry(layer, &record.evidence, operation, request).await
    {
        return Ok(Err(refusal));
    }
    let (status, location) = match record.reply {
        Reply::Done => (None, None),
        Reply::NotKept { status, location } => (
            StatusCode::from_u16(status).ok(),
            location.and_then(|location| HeaderValue::from_bytes(location).ok()),
        ),
        Reply::Kept(kept) => {
            let response = kept.replay(&plaintext)?;
            if !kept.has_coding() {
                return Ok(Ok(response));
            }
            let told = (Some(response.status()), response.headers().get(LOCATION).cloned());
            let decoding =
                record::make_acceptable(request.request(), response, kept.was_negotiated);
            match Box::pin(decoding).await {
                Some(response) => return Ok(Ok(response)),
                None => told,
            }
        }
    };
    Ok(Err(Cause::NotKept { status, location }.into()))
}

async fn check_retry(
    layer: &Layer,
    first: &Evidence,
    retry: &Keyed,
    request: &mut ServiceRequest,
) -> Result<(), Refusal> {
    check_credentials(layer, first, retry, request)?;
    let Some(fingerprint) = first.fingerprint else {
        return Ok(());
    };
    let (digest, limit) = ((first.version, fingerprint.digest), Some(fingerprint.longest_match));
    match is_same_request(layer, digest, limit, retry, request).await? {
        true => Ok(()),
        false => Err(Cause::KeyReused.into()),
    }
}
