//! A record before it is sealed, in postcard. The order of fields and variants is the format.

use serde::{Deserialize, Serialize};

use super::{
    credentials::{Credentials, Tokens},
    reply::Reply,
    seal::Unsealed,
};
use crate::{fingerprint::Fingerprint, store::Error, version::Version};

/// What a retry is checked against.
#[derive(Clone, Copy)]
pub(crate) struct Evidence {
    pub(crate) version: Version,
    /// `None` if the body was not read to its end.
    pub(crate) fingerprint: Option<Fingerprint>,
    pub(crate) credentials: Credentials,
}

pub(crate) struct Record<'a> {
    pub(crate) evidence: Evidence,
    pub(crate) reply: Reply<'a>,
}

/// All of version 1, and the start of version 2.
#[derive(Serialize, Deserialize)]
struct Start<'a> {
    #[serde(with = "serde_bytes")]
    digest: Option<[u8; 16]>,
    tokens: Tokens,
    #[serde(borrow)]
    reply: Reply<'a>,
}

#[derive(Serialize, Deserialize)]
struct Rest {
    #[serde(with = "serde_bytes")]
    cookies: Option<[u8; 32]>,
    longest_match: u64,
}

impl<'a> Record<'a> {
    #[inline]
    pub(crate) fn write(self) -> Unsealed {
        let Evidence { fingerprint, credentials: Credentials { tokens, cookies }, .. } =
            self.evidence;
        let start =
            Start { digest: fingerprint.map(|print| print.digest), tokens, reply: self.reply };
        let longest_match = fingerprint.map_or(0, |print| print.longest_match);
        Unsealed::of(&(start, Rest { cookies, longest_match }))
    }

    pub(crate) fn read(version: Version, plaintext: &'a [u8]) -> Result<Self, Error> {
        let (Start { digest, tokens, reply }, rest) =
            postcard::take_from_bytes(plaintext).map_err(|_| Error::Damaged)?;
        let Rest { cookies, longest_match } = match version {
            Version::One => Rest { cookies: None, longest_match: u64::MAX },
            Version::Two => postcard::from_bytes(rest).map_err(|_| Error::Damaged)?,
        };
        let fingerprint = digest.map(|digest| Fingerprint { digest, longest_match });
        let credentials = Credentials { tokens, cookies };
        Ok(Self { evidence: Evidence { version, fingerprint, credentials }, reply })
    }
}
