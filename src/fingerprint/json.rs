//! One spelling for JSON that differs only in member order, whitespace and string escapes.

use std::ops::Range;

use jiter::{Jiter, Peek};

const MAX_DEPTH: usize = 128;
/// Ends a string or a number. UTF-8 never contains it.
const END: u8 = 0xFF;

/// `None` if the body is not JSON, or nests too deep.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    let mut writer = Writer {
        parser: Jiter::new(body),
        out: Vec::with_capacity(2 * body.len()),
        members: Vec::with_capacity(8),
    };
    let first = writer.parser.peek().ok()?;
    writer.value(first, 0)?;
    writer.parser.finish().ok()?;
    Some(writer.out)
}

struct Writer<'a> {
    parser: Jiter<'a>,
    out: Vec<u8>,
    /// The members of all open objects, innermost last.
    members: Vec<Member>,
}

/// Places in the output.
struct Member {
    name: Range<usize>,
    end: usize,
}

impl Writer<'_> {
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
            let name_start = self.out.len();
            write_text(&mut self.out, b'"', name.as_bytes());
            let name = name_start..self.out.len();
            let value = self.parser.peek().ok()?;
            self.value(value, depth + 1)?;
            let end = self.out.len();
            self.members.push(Member { name, end });
            next = self.parser.next_key().ok()?;
        }

        let (out, members) = (&mut self.out, &mut self.members[first_member..]);
        let name = |member: &Member| &out[member.name.clone()];
        if !members.is_sorted_by_key(name) {
            // Stable: the order of a repeated name decides which value the app reads.
            members.sort_by_key(name);
            let unsorted = start..out.len();
            for member in members {
                out.extend_from_within(member.name.start..member.end);
            }
            out.drain(unsorted);
        }
        self.members.truncate(first_member);
        self.out.push(b'}');
        Some(())
    }
}

fn write_text(out: &mut Vec<u8>, kind: u8, text: &[u8]) {
    out.push(kind);
    out.extend_from_slice(text);
    out.push(END);
}
