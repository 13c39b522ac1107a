//! The headers of a form's part, whatever their order, case and quoting.

use actix_web::http::header::parse_extended_value;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

const MAX_HEADERS: usize = 32;
const DISPOSITION: &[u8] = b"content-disposition";
/// What the disposition's parameters count as: unknown, unknown and extended, and the three known ones.
/// They are in order, and no header's name has a semicolon.
const KINDS: [&[u8]; 5] = [b";", b";*", b";filename", b";filename*", b";name"];

/// Buffers that all parts use in turn.
#[derive(Default)]
pub(super) struct PartHeaders {
    /// For each kind, its fields in the order in which they came.
    parameters: [Vec<u8>; KINDS.len()],
    count: u32,
    value: Vec<u8>,
    all: Vec<u8>,
}

impl PartHeaders {
    /// Hashes the number of fields, then each one's name and value, sorted by name. `None` if the block
    /// does not parse or has no disposition.
    pub(super) fn hash(&mut self, block: &[u8]) -> Option<Sha256> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let httparse::Status::Complete((_, headers)) =
            httparse::parse_headers(block, &mut headers).ok()?
        else {
            return None;
        };
        // Of a repeated header the last counts.
        let (mut disposition, mut others) =
            (None, SmallVec::<[(SmallVec<[u8; 32]>, &[u8]); 2]>::new());
        for header in headers.iter().rev() {
            if header.name.as_bytes().eq_ignore_ascii_case(DISPOSITION) {
                disposition.get_or_insert(header.value);
            } else {
                let name = header.name.bytes().map(|byte| byte.to_ascii_lowercase());
                others.push((name.collect(), header.value));
            }
        }
        others.sort_by(|a, b| a.0.cmp(&b.0));
        others.dedup_by(|a, b| a.0 == b.0);
        self.read_disposition(str::from_utf8(disposition?).ok()?)?;

        self.all.clear();
        self.all.extend((self.count + others.len() as u32).to_be_bytes());
        let (before, after) =
            others.split_at(others.partition_point(|(name, _)| name[..] < *KINDS[0]));
        before.iter().for_each(|(name, value)| write_field(&mut self.all, name, value));
        self.parameters.iter().for_each(|fields| self.all.extend_from_slice(fields));
        after.iter().for_each(|(name, value)| write_field(&mut self.all, name, value));
        Some(Sha256::new_with_prefix(&self.all))
    }

    /// Accepts what actix's `ContentDisposition` did when version 1 was fixed, without its allocations.
    fn read_disposition(&mut self, text: &str) -> Option<()> {
        self.parameters.iter_mut().for_each(Vec::clear);
        self.count = 0;
        let (kind, mut rest) = split(text.trim(), b';');
        while !rest.is_empty() {
            if let Some(after) = rest.strip_prefix(';') {
                rest = after.trim_start();
                continue;
            }
            let (name, value) = split(rest, b'=');
            if matches!(name, "" | "*") || value.is_empty() {
                return None;
            }
            let (name, is_extended) =
                name.strip_suffix('*').map_or((name, false), |name| (name, true));
            self.value.clear();
            let kind = match is_extended {
                _ if name.eq_ignore_ascii_case("filename") => 2 + usize::from(is_extended),
                false if name.eq_ignore_ascii_case("name") => 4,
                _ => {
                    name.bytes().for_each(|byte| self.value.push(byte));
                    self.value.push(b'=');
                    usize::from(is_extended)
                }
            };
            rest = read_value(value, is_extended, &mut self.value)?;
            write_field(&mut self.parameters[kind], KINDS[kind], &self.value);
            self.count += 1;
        }
        (!kind.is_empty()).then_some(())
    }
}

/// Appends a parameter's value to `out`, and returns the parameters after it.
fn read_value<'a>(text: &'a str, is_extended: bool, out: &mut Vec<u8>) -> Option<&'a str> {
    let Some(quoted) = text.strip_prefix('"').filter(|_| !is_extended) else {
        let (token, rest) = split(text, b';');
        match is_extended {
            true => out.extend(parse_extended_value(token).ok()?.value),
            false => out.extend(token.bytes()),
        }
        return (!token.is_empty()).then_some(rest);
    };
    let mut bytes = quoted.bytes();
    loop {
        match bytes.next()? {
            b'"' => return Some(split(&quoted[quoted.len() - bytes.len()..], b';').1),
            b'\\' => out.push(bytes.next()?),
            byte => out.push(byte),
        }
    }
}

/// At the first `separator`, without the spaces around it.
#[inline]
fn split(text: &str, separator: u8) -> (&str, &str) {
    match text.bytes().position(|byte| byte == separator) {
        Some(at) => (trim_end(&text[..at]), trim_start(&text[at + 1..])),
        None => (trim_end(text), ""),
    }
}

// `trim` decodes a character to find that there is nothing to do.
#[inline]
fn trim_start(text: &str) -> &str {
    if text.as_bytes().first().is_some_and(u8::is_ascii_graphic) { text } else { text.trim_start() }
}

#[inline]
fn trim_end(text: &str) -> &str {
    if text.as_bytes().last().is_some_and(u8::is_ascii_graphic) { text } else { text.trim_end() }
}

#[inline]
fn write_field(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    for text in [name, value] {
        out.extend((text.len() as u32).to_be_bytes());
        match text {
            [only] => out.push(*only),
            _ => out.extend_from_slice(text),
        }
    }
}
