//! What a claim leaves in the store while its handler runs: `version (1)`, then the fingerprint if
//! that is known. The fingerprint is keyed, so it tells nothing of the request. Once a step has
//! begun, it is a sealed list of steps instead.

use bytes::Bytes;

use super::{seal::Seal, step_list::StepList};
use crate::{fingerprint::Fingerprint, store::Error, version::Version};

const LENGTH: usize = 17;

pub(crate) struct Trace {
    bytes: [u8; LENGTH],
    length: usize,
}

impl Trace {
    pub(crate) fn new(fingerprint: Option<Fingerprint>) -> Self {
        let mut bytes = [Version::CURRENT as u8; LENGTH];
        fingerprint.inspect(|fingerprint| bytes[1..].copy_from_slice(&fingerprint.digest));
        Self { bytes, length: if fingerprint.is_some() { LENGTH } else { 1 } }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// A stored trace, read.
pub(crate) enum EarlierAttempt {
    /// With its fingerprint's digest, if that was known.
    Plain(Version, Option<[u8; 16]>),
    Steps(StepList),
}

impl EarlierAttempt {
    pub(crate) async fn read(stored: Bytes, seal: &Seal) -> Result<Self, Error> {
        let version = Version::of(&stored)?;
        match stored.len() {
            1 | LENGTH => Ok(Self::Plain(version, stored[1..].try_into().ok())),
            _ => postcard::from_bytes(&seal.open_aside(stored).await?.1)
                .map(Self::Steps)
                .map_err(|_| Error::Damaged),
        }
    }
}
