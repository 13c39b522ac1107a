//! What a claim leaves in the store while its handler runs: `version (1)`, then the fingerprint if
//! that is known. The fingerprint is keyed, so it tells nothing of the request.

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

    /// A stored trace's version, and its fingerprint's digest.
    pub(crate) fn read(stored: &[u8]) -> Result<(Version, Option<[u8; 16]>), Error> {
        let version = Version::of(stored)?;
        match &stored[1..] {
            [] => Ok((version, None)),
            digest => Ok((version, Some(digest.try_into().map_err(|_| Error::Damaged)?))),
        }
    }
}
