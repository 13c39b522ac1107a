//! Makes a request's record ahead of its response, for the handler's own transaction.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use actix_web::{HttpRequest, ResponseError, dev::ResponseHead, http::header::ACCEPT_ENCODING};

use super::{context::RequestContext, marker::Idempotent, scope::tell_of_late_scope};
use crate::{
    fingerprint::Fingerprint,
    record::{Evidence, Record, Reply, ReplyRules, Seal},
    store::contract::ReceiptWriter,
};

/// Why a response cannot be issued. As an answer it is a 500.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReceiptError {
    /// The response's body is a stream.
    #[error("a receipt needs a response whose body is in memory, not a stream")]
    Stream,
    /// The response is larger than `max_response_size`.
    #[error("the response is larger than `max_response_size`")]
    TooLarge,
    /// The request's body has not been read to its end, so a retry could not be compared with it.
    #[error("a receipt cannot be issued before the upload has ended")]
    UploadUnfinished,
    /// The upload differs from that of an earlier attempt, whose steps are stored under the key.
    #[error("the key's steps belong to another request")]
    OtherRequest,
}

impl ResponseError for ReceiptError {}

pub(crate) struct Issuer {
    write_statement: ReceiptWriter,
    seal: Seal,
    evidence: Evidence,
    fingerprint: Arc<OnceLock<Fingerprint>>,
    /// That of the stored steps, if any.
    expected_digest: Option<[u8; 16]>,
    max_size: usize,
    rules: ReplyRules,
    was_negotiated: bool,
    /// Then the record may tell nothing.
    scope_came_late: bool,
    has_issued: Arc<AtomicBool>,
}

impl Issuer {
    /// `None` for a request that is not protected.
    pub(crate) async fn of(context: &RequestContext, request: &HttpRequest) -> Option<Self> {
        let (settings, operation) = (&context.settings, context.operation.as_ref()?);
        let ttl = settings.ttl(Some(Idempotent::find(context.marker, request)?));
        let scope_came_late = settings.scope.came_late(&operation.scope, request).await;
        if scope_came_late {
            tell_of_late_scope(operation.seal.id, request);
        } else if !operation.scope.is_known() {
            return None;
        }
        let write_statement = context.claim.lock().await.as_ref()?.hold.receipt_writer(ttl)?;
        Some(Self {
            write_statement,
            seal: operation.seal.clone(),
            evidence: operation.evidence(),
            fingerprint: operation.upload.shared_fingerprint(),
            expected_digest: context
                .steps
                .lock()
                .await
                .as_ref()
                .map(|list| list.fingerprint.digest),
            max_size: settings.options.max_response_size,
            rules: settings.options.reply.clone(),
            was_negotiated: request.headers().contains_key(ACCEPT_ENCODING),
            scope_came_late,
            has_issued: Arc::clone(context.has_issued.get_or_init(Arc::default)),
        })
    }

    pub(crate) fn statement(
        &self,
        head: &ResponseHead,
        body: &[u8],
    ) -> Result<String, ReceiptError> {
        if body.len() > self.max_size {
            return Err(ReceiptError::TooLarge);
        }
        let fingerprint = Some(*self.fingerprint.get().ok_or(ReceiptError::UploadUnfinished)?);
        if self
            .expected_digest
            .is_some_and(|digest| Some(digest) != fingerprint.map(|own| own.digest))
        {
            return Err(ReceiptError::OtherRequest);
        }
        let reply = match self.scope_came_late {
            true => Reply::Done,
            false => self.rules.kept(self.was_negotiated, head, body),
        };
        let record = Record { evidence: Evidence { fingerprint, ..self.evidence }, reply };
        let sealed = self.seal.close(record.write()).map_err(|_| ReceiptError::TooLarge)?;
        self.has_issued.store(true, SeqCst);
        Ok((self.write_statement)(&sealed))
    }
}
