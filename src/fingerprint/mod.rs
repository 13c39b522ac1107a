//! Tells an honest retry from another request under the same key.
//!
//! Fingerprints are stored, so any change here needs a new format version.

mod json;
mod multipart;

use actix_web::{dev::RequestHead, http::header::CONTENT_TYPE, web::Bytes};
use sha2::{Digest, Sha256};

use self::multipart::Form;
use crate::digest;

pub(crate) type Fingerprint = [u8; 32];

/// How the body was read. It is hashed too, so that no rule's output can pass for another's.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Rule {
    Bytes = b'B',
    Json = b'J',
    Form = b'M',
    Custom = b'C',
}

/// The fingerprint of a request whose whole body is at hand.
pub(crate) fn of_whole(head: &RequestHead, body: &Bytes) -> Fingerprint {
    let media_type = media_type(head);
    if is_json(media_type) {
        if let Some(canonical) = json::canonical(body) {
            return digest::finish(start(head, Rule::Json).chain_update(canonical));
        }
    } else if let Some(mut form) = form(head) {
        form.update(body.clone());
        if let Some(fingerprint) = form.finish() {
            return fingerprint;
        }
    }
    digest::finish(start(head, Rule::Bytes).chain_update(body))
}

/// The fingerprint of a request whose body the app has reduced to `essence`.
pub(crate) fn of_custom(head: &RequestHead, essence: &[u8]) -> Fingerprint {
    digest::finish(start(head, Rule::Custom).chain_update(essence))
}

/// Fingerprints a body as it passes, in constant memory.
pub(crate) struct Streaming {
    /// Kept for a form too, which may turn out not to parse.
    bytes: Sha256,
    form: Option<Form>,
}

impl Streaming {
    pub(crate) fn new(head: &RequestHead) -> Self {
        Self { bytes: start(head, Rule::Bytes), form: form(head) }
    }

    pub(crate) fn update(&mut self, chunk: &Bytes) {
        self.bytes.update(chunk);
        if let Some(form) = &mut self.form {
            form.update(chunk.clone());
        }
    }

    pub(crate) fn finish(self) -> Fingerprint {
        let form = self.form.and_then(Form::finish);
        form.unwrap_or_else(|| digest::finish(self.bytes))
    }
}

fn start(head: &RequestHead, rule: Rule) -> Sha256 {
    let fields = [
        head.method.as_str().as_bytes(),
        head.uri.path().as_bytes(),
        head.uri.query().unwrap_or_default().as_bytes(),
        &media_type(head).to_ascii_lowercase(),
    ];
    digest::of_fields(rule as u8, &fields)
}

fn media_type(head: &RequestHead) -> &[u8] {
    let value = head.headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
    let mut parts = value.unwrap_or_default().split(|&byte| byte == b';');
    parts.next().unwrap_or_default().trim_ascii()
}

fn is_json(media_type: &[u8]) -> bool {
    media_type.eq_ignore_ascii_case(b"application/json")
        || (media_type.last_chunk::<5>()).is_some_and(|end| end.eq_ignore_ascii_case(b"+json"))
}

fn form(head: &RequestHead) -> Option<Form> {
    if !media_type(head).eq_ignore_ascii_case(b"multipart/form-data") {
        return None;
    }
    let boundary = multer::parse_boundary(head.headers.get(CONTENT_TYPE)?.to_str().ok()?).ok()?;
    Some(Form::new(boundary, start(head, Rule::Form)))
}
