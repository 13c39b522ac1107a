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

use super::{context::Keyed, refusal::Refusal, upload};
use crate::{
    problem::Cause,
    record::{self, Record, Reply},
    store,
};

/// Fails if the record is damaged.
pub(super) async fn replay(
    sealed: Bytes,
    operation: &Keyed,
    request: &mut ServiceRequest,
) -> Result<Result<HttpResponse, Refusal>, store::Error> {
    let plaintext = operation.seal.open(sealed)?;
    let record = Record::read(&plaintext)?;
    if !matches!(record.reply, Reply::Done)
        && let Err(refusal) = check_retry(&record, operation, request).await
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
    record: &Record<'_>,
    operation: &Keyed,
    request: &mut ServiceRequest,
) -> Result<(), Refusal> {
    if record.credentials != operation.credentials {
        return Err(Cause::CredentialsChanged.into());
    }
    if record.fingerprint.is_some() && operation.upload.fingerprint().is_none() {
        Box::pin(upload::read_to_end(request)).await?;
    }
    if record.fingerprint.is_some() && record.fingerprint != operation.upload.fingerprint() {
        return Err(Cause::KeyReused.into());
    }
    Ok(())
}
