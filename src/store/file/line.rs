//! A line of a lockfile. It is cacache's index line, so that a rename turns a lockfile into an
//! index bucket: `\n`, the SHA-256 of the JSON in hex, `\t`, the JSON.

use std::io::{self, Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::change::now;
use crate::store::{
    error::Error,
    id::{RecordId, to_hex},
};

/// The integrity of an inline record, which has no content file: that of empty content.
const NO_CONTENT: &str = "sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=";
/// The newline, the checksum and the tab.
const JSON_START: usize = 66;

#[derive(Clone)]
pub(super) struct Line {
    pub(super) value: Value,
    /// In milliseconds since the Unix epoch.
    pub(super) expires: u64,
    /// That of the change that wrote it. Zero in version 1.
    pub(super) stamp: u64,
}

#[derive(Clone, PartialEq)]
pub(super) enum Value {
    /// Has no integrity, which cacache reads as "no entry".
    Trace(Bytes),
    Inline(Bytes),
    /// A large record, by the SHA-256 of its content file.
    Content([u8; 32]),
}

#[derive(Deserialize)]
struct Json<'a> {
    integrity: Option<&'a str>,
    time: u64,
    metadata: Option<&'a str>,
    #[serde(default)]
    stamp: u64,
}

impl Line {
    pub(super) fn is_live(&self) -> bool {
        self.expires > now()
    }

    pub(super) fn encode(&self, id: RecordId) -> io::Result<Vec<u8>> {
        let (integrity, bytes) = match &self.value {
            Value::Trace(trace) => ("null".to_owned(), Some(trace)),
            Value::Inline(record) => (format!("\"{NO_CONTENT}\""), Some(record)),
            Value::Content(hash) => (format!("\"{}\"", integrity(hash)), None),
        };
        let mut line = Vec::with_capacity(320 + bytes.map_or(0, |bytes| bytes.len() * 4 / 3));
        line.resize(JSON_START, b'\t');
        // Nothing here needs an escape.
        let Self { expires, stamp, .. } = self;
        write!(
            line,
            r#"{{"key":"{id}","integrity":{integrity},"time":{expires},"size":0,"stamp":{stamp},"metadata":"#
        )?;
        match bytes {
            Some(bytes) => write!(line, "\"{}\"}}", BASE64_STANDARD.encode(bytes))?,
            None => line.extend(b"null}"),
        }
        let sum = checksum(&line[JSON_START..]);
        line[0] = b'\n';
        line[1..JSON_START - 1].copy_from_slice(&sum);
        Ok(line)
    }

    /// A lockfile's last whole line, and whether a kill has cut a later one short. Anything else
    /// that does not read is damage.
    pub(super) fn of_lockfile(content: &[u8]) -> Result<(Option<Self>, bool), Error> {
        if content.is_empty() {
            return Ok((None, false));
        }
        let last = split_last(content)?.1;
        match Self::decode(last) {
            Some(line) => Ok((Some(line), false)),
            None if last.contains(&b'}') => Err(Error::Damaged),
            None => Ok((Some(Self::before_last(content)?), true)),
        }
    }

    pub(super) fn last(content: &[u8]) -> Result<Self, Error> {
        Self::decode(split_last(content)?.1).ok_or(Error::Damaged)
    }

    pub(super) fn before_last(content: &[u8]) -> Result<Self, Error> {
        Self::last(split_last(content)?.0)
    }

    fn decode(text: &[u8]) -> Option<Self> {
        let (sum, [b'\t', json @ ..]) = text.split_first_chunk()? else {
            return None;
        };
        let json: Json = serde_json::from_slice(json).ok().filter(|_| *sum == checksum(json))?;
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        let value = match (json.integrity, json.metadata) {
            (None, trace) => Value::Trace(decode(trace?)?.into()),
            (Some(_), Some(record)) => Value::Inline(decode(record)?.into()),
            (Some(integrity), None) => Value::Content(parse_integrity(integrity)?),
        };
        Some(Self { value, expires: json.time, stamp: json.stamp })
    }
}

fn split_last(content: &[u8]) -> Result<(&[u8], &[u8]), Error> {
    let start = memchr::memrchr(b'\n', content).ok_or(Error::Damaged)?;
    Ok((&content[..start], &content[start + 1..]))
}

/// The id that a bucket is for, which its name does not tell.
pub(super) fn id_in(content: &[u8]) -> Option<RecordId> {
    let digits = content.get(JSON_START..)?.strip_prefix(br#"{"key":""#)?.get(..64)?;
    str::from_utf8(digits).ok()?.parse().ok()
}

pub(super) fn integrity(hash: &[u8; 32]) -> String {
    format!("sha256-{}", BASE64_STANDARD.encode(hash))
}

pub(super) fn parse_integrity(text: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text.strip_prefix("sha256-")?).ok()?.try_into().ok()
}

fn checksum(json: &[u8]) -> [u8; 64] {
    to_hex(&Sha256::digest(json).into())
}
