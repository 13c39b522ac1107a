//! Tells an honest retry from another request under the same key.
//!
//! Fingerprints are stored, so any change here needs a new format version.

mod json;
mod multipart;

use std::borrow::Cow;

use actix_web::{dev::RequestHead, http::header::CONTENT_TYPE};
use sha2::{Digest, Sha256};

use self::multipart::Form;
use crate::digest;

/// The first half of a keyed SHA-256.
pub(crate) type Fingerprint = [u8; 16];

/// How the body was read. It is hashed too, so that no rule's output can pass for another's.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Rule {
    Bytes = b'B',
    Json = b'J',
    Form = b'M',
    Custom = b'C',
}

/// A request without its body.
pub(crate) struct Head<'a> {
    secret: &'a [u8],
    head: &'a RequestHead,
    content_type: &'a [u8],
    media_type: Cow<'a, [u8]>,
}

impl<'a> Head<'a> {
    pub(crate) fn new(secret: &'a [u8], head: &'a RequestHead) -> Self {
        let content_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let name = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        let media_type = match name.iter().any(u8::is_ascii_uppercase) {
            true => name.to_ascii_lowercase().into(),
            false => name.into(),
        };
        Self { secret, head, content_type, media_type }
    }

    pub(crate) fn with_whole(&self, body: &[u8]) -> Fingerprint {
        if *self.media_type == *b"application/json" || self.media_type.ends_with(b"+json") {
            if let Some(canonical) = json::canonical(body) {
                return self.with(Rule::Json, &canonical);
            }
        } else if let Some(mut form) = self.form() {
            form.update(body);
            if let Some(hasher) = form.finish() {
                return finish(hasher);
            }
        }
        self.with(Rule::Bytes, body)
    }

    /// For a body that the app has reduced to `essence`.
    pub(crate) fn with_custom(&self, essence: &[u8]) -> Fingerprint {
        self.with(Rule::Custom, essence)
    }

    pub(crate) fn with_stream(&self) -> Streaming {
        Streaming { bytes: self.start(Rule::Bytes), form: self.form() }
    }

    fn with(&self, rule: Rule, body: &[u8]) -> Fingerprint {
        let mut hasher = self.start(rule);
        hasher.update(body);
        finish(hasher)
    }

    #[inline]
    fn start(&self, rule: Rule) -> Sha256 {
        let (method, uri) = (self.head.method.as_str(), &self.head.uri);
        let [method, path, query] =
            [method, uri.path(), uri.query().unwrap_or_default()].map(str::as_bytes);
        digest::of_fields(rule as u8, &[self.secret, method, path, query, &self.media_type])
    }

    fn form(&self) -> Option<Form> {
        if *self.media_type != *b"multipart/form-data" {
            return None;
        }
        let boundary = multer::parse_boundary(str::from_utf8(self.content_type).ok()?).ok()?;
        Some(Form::new(boundary, self.start(Rule::Form)))
    }
}

/// Fingerprints a body as it passes, in constant memory.
pub(crate) struct Streaming {
    /// Kept for a form too, which may turn out not to parse.
    bytes: Sha256,
    form: Option<Form>,
}

impl Streaming {
    pub(crate) fn update(&mut self, chunk: &[u8]) {
        self.bytes.update(chunk);
        if let Some(form) = &mut self.form {
            form.update(chunk);
        }
    }

    pub(crate) fn finish(self) -> Fingerprint {
        finish(self.form.and_then(Form::finish).unwrap_or(self.bytes))
    }
}

#[inline]
fn finish(hasher: Sha256) -> Fingerprint {
    let digest = digest::finish(hasher);
    std::array::from_fn(|index| digest[index])
}
