//! What a claim leaves in the store while its handler runs: `version (1)`; then the fingerprint (16),
//! if there is a scope; then `H` if that leaves the body out. The fingerprint is keyed, so it tells
//! nothing of the request. Once a step has begun, the trace is a sealed list of steps instead.

use bytes::Bytes;

use super::{seal::Seal, step_list::StepList};
use crate::{fingerprint::Fingerprint, store::Error, version::Version};

const LENGTH: usize = 17;
const HEAD_ONLY: u8 = b'H';

pub(crate) struct Trace {
    bytes: [u8; LENGTH + 1],
    length: usize,
}

impl Trace {
    pub(crate) const BARE: Self = Self { bytes: [Version::CURRENT as u8; LENGTH + 1], length: 1 };

    pub(crate) fn of_request(fingerprint: Fingerprint) -> Self {
        let mut trace = Self { length: LENGTH, ..Self::BARE };
        trace.bytes[1..LENGTH].copy_from_slice(&fingerprint.digest);
        trace.bytes[LENGTH] = HEAD_ONLY;
        trace
    }

    pub(crate) fn of_head(fingerprint: Fingerprint) -> Self {
        Self { length: LENGTH + 1, ..Self::of_request(fingerprint) }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// A stored trace, read.
pub(crate) enum EarlierAttempt {
    Bare,
    /// With a fingerprint's digest.
    Request(Version, [u8; 16]),
    Head([u8; 16]),
    Steps(StepList),
}

impl EarlierAttempt {
    pub(crate) async fn read(stored: Bytes, seal: &Seal) -> Result<Self, Error> {
        let version = Version::of(&stored)?;
        Ok(match stored[1..].split_first_chunk() {
            _ if stored.len() == 1 => Self::Bare,
            Some((digest, [])) => Self::Request(version, *digest),
            Some((digest, [HEAD_ONLY])) => Self::Head(*digest),
            _ => Self::Steps(
                postcard::from_bytes(&seal.open_aside(stored).await?.1)
                    .map_err(|_| Error::Damaged)?,
            ),
        })
    }
}
