//! A form's parts, without their boundary: the digest of each part's headers and bytes, in order.

use memchr::memmem::{self, Finder};
use sha2::{Digest, Sha256};

use super::part_headers::PartHeaders;

/// The body is read in windows of this size, whatever its chunks. One that holds nothing but preamble or
/// headers ends the form, which bounds the buffer.
const WINDOW: usize = 64 << 10;

pub(super) struct Form {
    /// A line break, two dashes and the boundary.
    delimiter: Finder<'static>,
    stage: Stage,
    /// What has not been parsed yet.
    buffer: Vec<u8>,
    size: usize,
    has_advanced: bool,
    parts: u64,
    headers: PartHeaders,
    /// Of the part that is being read.
    part: Sha256,
    whole: Sha256,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Preamble,
    AfterBoundary,
    Headers,
    Data,
    Closed,
    Malformed,
}

impl Form {
    pub(super) fn new(boundary: &str, whole: Sha256) -> Self {
        Self {
            delimiter: Finder::new(&format!("\r\n--{boundary}")).into_owned(),
            stage: Stage::Preamble,
            buffer: Vec::new(),
            size: 0,
            has_advanced: false,
            parts: 0,
            headers: PartHeaders::default(),
            part: Sha256::new(),
            whole,
        }
    }

    pub(super) fn update(&mut self, mut chunk: &[u8]) {
        let may_be_last = chunk.trim_ascii_end().ends_with(b"--");
        while !chunk.is_empty() && !matches!(self.stage, Stage::Closed | Stage::Malformed) {
            let piece;
            (piece, chunk) = chunk.split_at(chunk.len().min(WINDOW - self.size % WINDOW));
            self.buffer.extend_from_slice(piece);
            self.size += piece.len();
            if self.size.is_multiple_of(WINDOW) {
                self.parse();
                if !std::mem::take(&mut self.has_advanced) && self.stage != Stage::Closed {
                    self.stage = Stage::Malformed;
                }
            }
        }
        self.size += chunk.len();
        // The app's parser stops at the closing boundary, so that must be noticed at once.
        if may_be_last && self.stage == Stage::Data {
            self.parse();
        }
    }

    /// With the number of parts. `None` unless a well-formed form has been closed.
    pub(super) fn closed(&self) -> Option<(Sha256, u64)> {
        (self.stage == Stage::Closed && self.parts > 0).then(|| (self.whole.clone(), self.parts))
    }

    pub(super) fn finish(mut self) -> Option<(Sha256, u64)> {
        self.parse();
        // A closing boundary may lie in a preamble, where the app's parser reads on.
        let is_empty = self.stage == Stage::Closed
            && self.size <= self.delimiter.needle().len() + "--\r\n".len();
        self.closed().or_else(|| is_empty.then_some((self.whole, 0)))
    }

    fn parse(&mut self) {
        let (mut buffer, mut start) = (std::mem::take(&mut self.buffer), 0);
        while let Some(length) = self.step(&buffer[start..]) {
            start += length;
        }
        buffer.drain(..start);
        self.buffer = buffer;
    }

    /// Returns how many bytes it has used, or `None` if it needs more.
    fn step(&mut self, text: &[u8]) -> Option<usize> {
        let delimiter = self.delimiter.needle();
        let (stage, length) = match self.stage {
            Stage::Closed | Stage::Malformed => return None,
            Stage::Preamble => {
                (Stage::AfterBoundary, memmem::find(text, &delimiter[2..])? + delimiter.len() - 2)
            }
            Stage::AfterBoundary if text.first_chunk()? == b"--" => (Stage::Closed, 2),
            Stage::AfterBoundary => {
                let padding = text.iter().position(|byte| !matches!(byte, b' ' | b'\t'))?;
                (
                    if text[padding..].first_chunk()? == b"\r\n" {
                        Stage::Headers
                    } else {
                        Stage::Malformed
                    },
                    padding + 2,
                )
            }
            Stage::Headers => {
                let length = memchr::memchr_iter(b'\n', text)
                    .find(|end| text[..=*end].ends_with(b"\r\n\r\n"))?
                    + 1;
                let hasher = self.headers.hash(&text[..length]);
                let stage = if hasher.is_some() { Stage::Data } else { Stage::Malformed };
                (self.part, self.parts, self.has_advanced) =
                    (hasher.unwrap_or_default(), self.parts + 1, true);
                (stage, length)
            }
            Stage::Data => {
                let end = self.delimiter.find(text);
                // The last bytes may be the start of a delimiter.
                let length =
                    end.or(text.len().checked_sub(delimiter.len()).filter(|length| *length > 0))?;
                self.part.update(&text[..length]);
                self.has_advanced = true;
                if end.is_none() {
                    return Some(length);
                }
                self.whole.update(self.part.finalize_reset());
                (Stage::AfterBoundary, length + delimiter.len())
            }
        };
        self.stage = stage;
        Some(length)
    }
}
