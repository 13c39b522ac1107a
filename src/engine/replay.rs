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

use super::{admit::Stop, attempt::Evidence, upload};
use crate::{
    problem::Cause,
    record::{self, Kept, Record, Reply},
};

pub(super) async fn replay(
    sealed: Bytes,
    evidence: &Evidence,
    request: &mut ServiceRequest,
) -> Result<HttpResponse, Stop> {
    let plaintext = evidence.seal.open(sealed)?;
    let Record { fingerprint, credentials, reply } = Record::read(&plaintext)?;
    if !matches!(reply, Reply::Done) {
        if credentials != evidence.credentials {
            return Err(Cause::CredentialsChanged.into());
        }
        if fingerprint.is_some() && evidence.upload.fingerprint().is_none() {
            let read = Box::pin(upload::read_to_end(request)).await;
            read.map_err(|error| Stop::Answer(error.into()))?;
        }
        if fingerprint.is_some() && fingerprint != evidence.upload.fingerprint() {
            return Err(Cause::KeyReused.into());
        }
    }

    let (status, location) = match reply {
        Reply::Done => (None, None),
        Reply::NotKept { status, location } => (
            StatusCode::from_u16(status).ok(),
            location.and_then(|location| HeaderValue::from_bytes(location).ok()),
        ),
        Reply::Kept(kept) if !kept.has_coding() => return Ok(kept.replay(&plaintext)?),
        Reply::Kept(kept) => return Box::pin(replay_coded(kept, &plaintext, request)).await,
    };
    Err(Cause::NotKept { status, location }.into())
}

async fn replay_coded(
    kept: Kept<'_>,
    plaintext: &Bytes,
    request: &ServiceRequest,
) -> Result<HttpResponse, Stop> {
    let response = kept.replay(plaintext)?;
    let (status, location) = (Some(response.status()), response.headers().get(LOCATION).cloned());
    let acceptable =
        record::make_acceptable(request.request(), response, kept.was_negotiated).await;
    Ok(acceptable.ok_or(Cause::NotKept { status, location })?)
}
