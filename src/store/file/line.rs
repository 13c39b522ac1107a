//! A line of a lockfile. It is cacache's index line, so that a rename turns a lockfile into an
//! index bucket: `\n`, the SHA-256 of the JSON in hex, `\t`, the JSON.

use std::io;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::now;
use crate::store::{Error, RecordId};

/// The integrity of an inline record, which has no content file: that of empty content.
const NO_CONTENT: &str = "sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=";

#[derive(Clone)]
pub(super) struct Line {
    pub(super) entry: Entry,
    /// In milliseconds since the Unix epoch.
    pub(super) expires: u64,
}

#[derive(Clone)]
pub(super) enum Entry {
    /// Has no integrity, which cacache reads as "no entry".
    Trace(Bytes),
    Inline(Bytes),
    /// A large record, by the SHA-256 of its content file.
    Content([u8; 32]),
}

#[derive(Serialize, Deserialize)]
struct Json {
    key: String,
    integrity: Option<String>,
    /// The expiry.
    time: u64,
    size: usize,
    /// A trace or an inline record, in base64.
    metadata: Option<String>,
}

impl Line {
    pub(super) fn is_live(&self) -> bool {
        self.expires > now()
    }

    pub(super) fn encode(&self, id: RecordId) -> io::Result<Vec<u8>> {
        let (integrity, bytes) = match &self.entry {
            Entry::Trace(trace) => (None, Some(trace)),
            Entry::Inline(record) => (Some(NO_CONTENT.to_owned()), Some(record)),
            Entry::Content(hash) => (Some(integrity(hash)), None),
        };
        let metadata = bytes.map(|bytes| BASE64_STANDARD.encode(bytes));
        let json = Json { key: id.to_string(), integrity, time: self.expires, size: 0, metadata };
        let json = serde_json::to_vec(&json)?;
        Ok([b"\n", &checksum(&json)[..], b"\t", &json].concat())
    }

    /// The whole lines of a file, each with the offset of its end. A kill can cut the last line
    /// short, if it is not the first; anything else that does not read is damage.
    pub(super) fn decode_all(content: &[u8]) -> Result<Vec<(Self, u64)>, Error> {
        let (mut lines, mut end) = (Vec::new(), 0);
        let Some(texts) = content.strip_prefix(b"\n") else {
            return content.is_empty().then_some(lines).ok_or(Error::Damaged);
        };
        for text in texts.split(|&byte| byte == b'\n') {
            end += 1 + text.len();
            match Self::decode(text) {
                Some(line) => lines.push((line, end as u64)),
                None if end == content.len() && !lines.is_empty() && !text.contains(&b'}') => {}
                None => return Err(Error::Damaged),
            }
        }
        Ok(lines)
    }

    fn decode(text: &[u8]) -> Option<Self> {
        let (sum, [b'\t', json @ ..]) = text.split_first_chunk()? else {
            return None;
        };
        let json: Json = serde_json::from_slice(json).ok().filter(|_| *sum == checksum(json))?;
        let entry = match (json.integrity, json.metadata) {
            (None, Some(trace)) => Entry::Trace(BASE64_STANDARD.decode(trace).ok()?.into()),
            (integrity, metadata) => Entry::record(&integrity?, metadata.as_deref())?,
        };
        Some(Self { entry, expires: json.time })
    }
}

impl Entry {
    pub(super) fn record(integrity: &str, metadata: Option<&str>) -> Option<Self> {
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        Some(match metadata {
            Some(record) => Self::Inline(decode(record)?.into()),
            None => Self::Content(decode(integrity.strip_prefix("sha256-")?)?.try_into().ok()?),
        })
    }
}

pub(super) fn integrity(hash: &[u8; 32]) -> String {
    format!("sha256-{}", BASE64_STANDARD.encode(hash))
}

fn checksum(json: &[u8]) -> [u8; 64] {
    crate::store::id::to_hex(&Sha256::digest(json).into())
}
