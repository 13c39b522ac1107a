//! Makes stored bytes unreadable without the scope and the client's key.
//!
//! A record is `version (1) | nonce (12) | ciphertext | tag (16)`, in AES-128-GCM with the version
//! and the record id as associated data.

use aes_gcm::{AeadInOut, Aes128Gcm, KeyInit};
use bytes::Bytes;
use postcard::ser_flavors::Size;
use serde::Serialize;

use crate::{
    digest,
    key::Key,
    store::{Error, RecordId},
    version::Version,
};

const KEY: usize = 16;
const NONCE: usize = 12;
const TAG: usize = 16;

pub(crate) struct Seal {
    pub(crate) id: RecordId,
    /// The cipher's key, then the fingerprint's.
    secret: [u8; 32],
}

impl Seal {
    pub(crate) fn new(id: RecordId, scope: &str, key: &Key) -> Self {
        let secret = digest::finish(digest::of_fields(b'S', &[scope.as_bytes(), key.as_bytes()]));
        Self { id, secret }
    }

    pub(super) fn close(&self, record: &impl Serialize) -> Result<Bytes, Error> {
        let size = postcard::serialize_with_flavor(record, Size::default());
        let mut sealed =
            vec![Version::CURRENT as u8; 1 + NONCE + size.map_err(Error::unavailable)? + TAG];
        let (nonce, text, tag) = split(&mut sealed)?;
        postcard::to_slice(record, text).map_err(Error::unavailable)?;
        *nonce = rand::random();
        let made = (self.cipher())
            .encrypt_inout_detached(
                (&*nonce).into(),
                &self.associated_data(Version::CURRENT),
                text.into(),
            )
            .map_err(|_| Error::unavailable("the record is too large to seal"))?;
        *tag = made.into();
        Ok(sealed.into())
    }

    /// Returns the plaintext.
    pub(crate) fn open(&self, sealed: Bytes) -> Result<(Version, Bytes), Error> {
        let (version, mut sealed) = (Version::of(&sealed)?, Vec::from(sealed));
        let (nonce, text, tag) = split(&mut sealed)?;
        let (length, data) = (text.len(), self.associated_data(version));
        (self.cipher())
            .decrypt_inout_detached((&*nonce).into(), &data, text.into(), (&*tag).into())
            .map_err(|_| Error::Damaged)?;
        Ok((version, Bytes::from(sealed).slice(1 + NONCE..1 + NONCE + length)))
    }

    pub(crate) fn fingerprint_key(&self) -> &[u8] {
        &self.secret[KEY..]
    }

    fn cipher(&self) -> Aes128Gcm {
        Aes128Gcm::new(&std::array::from_fn::<_, KEY, _>(|index| self.secret[index]).into())
    }

    fn associated_data(&self, version: Version) -> [u8; 33] {
        let mut data = [version as u8; 33];
        data[1..].copy_from_slice(self.id.as_bytes());
        data
    }
}

type Parts<'a> = (&'a mut [u8; NONCE], &'a mut [u8], &'a mut [u8; TAG]);

fn split(sealed: &mut [u8]) -> Result<Parts<'_>, Error> {
    let [_version, rest @ ..] = sealed else {
        return Err(Error::Damaged);
    };
    let (nonce, rest) = rest.split_first_chunk_mut().ok_or(Error::Damaged)?;
    let (text, tag) = rest.split_last_chunk_mut().ok_or(Error::Damaged)?;
    Ok((nonce, text, tag))
}
