//! Answers a retry from its record.

use actix_web::{
    HttpResponse,
    dev::ServiceRequest,
    http::{
        StatusCode,
        header::{CONTENT_ENCODING, HeaderValue, LOCATION},
    },
    web::Bytes,
};

use super::admit::{Evidence, Stop};
use crate::{
    problem::Cause,
    record::{self, Record, Reply},
};

pub(super) async fn replay(
    sealed: Bytes,
    evidence: &Evidence,
    request: &mut ServiceRequest,
) -> Result<HttpResponse, Stop> {
    let plaintext = evidence.seal.open(sealed)?;
    let record = Record::read(&plaintext)?;
    if !matches!(record.reply, Reply::Done) {
        if record.credentials != evidence.credentials {
            return Err(Cause::CredentialsChanged.into());
        }
        if let Some(first) = record.fingerprint {
            let own = evidence.upload.read_to_end(request).await;
            if own.map_err(|error| Stop::Answer(error.into()))? != first {
                return Err(Cause::KeyReused.into());
            }
        }
    }

    let (status, location) = match record.reply {
        Reply::Done => (None, None),
        Reply::NotKept { status, location } => (
            StatusCode::from_u16(status).ok(),
            location.and_then(|location| HeaderValue::from_bytes(location).ok()),
        ),
        Reply::Kept(kept) => {
            let response = kept.replay(&plaintext)?;
            if !response.headers().contains_key(CONTENT_ENCODING) {
                return Ok(response.map_into_boxed_body());
            }
            let first = (Some(response.status()), response.headers().get(LOCATION).cloned());
            let decoding =
                record::make_acceptable(request.request(), response, kept.was_negotiated);
            match Box::pin(decoding).await {
                Some(response) => return Ok(response.map_into_boxed_body()),
                None => first,
            }
        }
    };
    Err(Cause::NotKept { status, location }.into())
}
