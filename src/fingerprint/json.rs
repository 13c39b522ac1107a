//! One spelling for JSON that differs only in member order, whitespace and string escapes.

use std::ops::Range;

use jiter::{Jiter, Peek};
use smallvec::SmallVec;

use super::order::{self, Member, SHORT};

const MAX_DEPTH: usize = 128;
/// Ends a string or a number. UTF-8 never contains it.
const END: u8 = 0xFF;
/// A smaller object is put in order at once. To do so for larger ones would copy a deeply nested value
/// once for each level.
const LARGE_OBJECT: usize = 1024;

/// `None` if the body is not JSON, or nests too deep.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    let out = Vec::with_capacity(2 * body.len() + 2);
    let mut writer = Writer {
        parser: Jiter::new(body),
        out,
        members: SmallVec::new(),
        postponed: Vec::new(),
        sorted: Vec::new(),
    };
    let first = writer.parser.peek().ok()?;
    writer.value(first, 0)?;
    writer.parser.finish().ok()?;
    if writer.postponed.is_empty() {
        return Some(writer.out);
    }
    writer.postponed.sort_unstable_by_key(|object| object.range.start);
    let mut in_order = Vec::with_capacity(writer.out.len() + SHORT);
    writer.copy_in_order(0..writer.out.len(), &mut in_order);
    Some(in_order)
}

struct Writer<'a> {
    parser: Jiter<'a>,
    out: Vec<u8>,
    /// The members of all open objects, innermost last.
    members: SmallVec<[Member; 16]>,
    postponed: Vec<Postponed>,
    /// The members of all postponed objects.
    sorted: Vec<Member>,
}

/// A large object whose members are still in the order in which they came.
struct Postponed {
    /// Between its braces.
    range: Range<usize>,
    /// In `Writer::sorted`.
    members: Range<usize>,
}

impl Writer<'_> {
    #[inline(always)]
    fn value(&mut self, peek: Peek, depth: usize) -> Option<()> {
        match peek {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => return None,
            Peek::Array => self.array(depth)?,
            Peek::Object => self.object(depth)?,
            Peek::String => {
                write_text(&mut self.out, b'"', self.parser.known_str().ok()?.as_bytes())
            }
            Peek::Null | Peek::True | Peek::False => {
                self.parser.known_skip(peek).ok()?;
                self.out.push(peek.into_inner());
            }
            _ => write_text(&mut self.out, b'#', self.parser.known_number_bytes(peek).ok()?),
        }
        Some(())
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.out.push(b'[');
        let mut next = self.parser.known_array().ok()?;
        while let Some(item) = next {
            self.value(item, depth + 1)?;
            next = self.parser.array_step().ok()?;
        }
        self.out.push(b']');
        Some(())
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        self.out.push(b'{');
        let (start, first_member) = (self.out.len(), self.members.len());
        let mut next = self.parser.known_object().ok()?;
        while let Some(name) = next {
            let start = self.out.len() as u32;
            write_text(&mut self.out, b'"', name.as_bytes());
            let name_end = self.out.len() as u32;
            let value = self.parser.peek().ok()?;
            self.value(value, depth + 1)?;
            self.members.push(Member { start, name_end, end: self.out.len() as u32 });
            next = self.parser.next_key().ok()?;
        }

        let (out, members) = (&mut self.out, &mut self.members[first_member..]);
        if order::sort(out, members).has_changed {
            let range = start..out.len();
            if range.len() >= LARGE_OBJECT {
                let first = self.sorted.len();
                self.sorted.extend_from_slice(members);
                self.postponed.push(Postponed { range, members: first..self.sorted.len() });
            } else {
                members.iter().for_each(|member| out.extend_from_within(member.range()));
                out.drain(range);
            }
        }
        self.members.truncate(first_member);
        self.out.push(b'}');
        Some(())
    }

    fn copy_in_order(&self, mut range: Range<usize>, target: &mut Vec<u8>) {
        // An object inside this range starts after its first byte.
        while range.len() > LARGE_OBJECT
            && let next = self.postponed.partition_point(|object| object.range.start <= range.start)
            && let Some(object) =
                self.postponed.get(next).filter(|object| object.range.start < range.end)
        {
            target.extend_from_slice(&self.out[range.start..object.range.start]);
            for member in &self.sorted[object.members.clone()] {
                match member.range().len() {
                    ..=LARGE_OBJECT => member.copy(&self.out, target),
                    _ => self.copy_in_order(member.range(), target),
                }
            }
            range.start = object.range.end;
        }
        target.extend_from_slice(&self.out[range]);
    }
}

#[inline(always)]
fn write_text(out: &mut Vec<u8>, kind: u8, text: &[u8]) {
    match text {
        // Spares the call that a copy is.
        [only] => out.extend_from_slice(&[kind, *only, END]),
        _ => {
            out.push(kind);
            out.extend_from_slice(text);
            out.push(END);
        }
    }
}
