//! One spelling for a query or a urlencoded form, whatever its escapes and the order of its fields.

use std::ops::Range;

use percent_encoding::percent_decode;

/// Places in the output.
struct Field {
    name: Range<usize>,
    end: usize,
}

pub(super) fn canonical(text: &[u8]) -> Vec<u8> {
    let (mut out, mut fields) = (Vec::with_capacity(text.len() + 1), Vec::new());
    for field in text.split(|&byte| byte == b'&') {
        let (start, mut sides) = (out.len(), field.splitn(2, |&byte| byte == b'='));
        write_decoded(&mut out, sides.next().unwrap_or_default(), b"%&=");
        let name = start..out.len();
        if let Some(value) = sides.next() {
            out.push(b'=');
            write_decoded(&mut out, value, b"%&");
        }
        out.push(b'&');
        fields.push(Field { name, end: out.len() });
    }

    let name = |field: &Field| &out[field.name.clone()];
    fields.sort_unstable_by_key(name);
    // Where a name repeats, the order can say which values belong together.
    if fields.windows(2).any(|pair| name(&pair[0]) == name(&pair[1])) {
        return out;
    }
    let mut sorted = Vec::with_capacity(out.len());
    fields.iter().for_each(|field| sorted.extend_from_slice(&out[field.name.start..field.end]));
    sorted
}

/// Works on bytes, so that two escapes that are not UTF-8 stay apart.
fn write_decoded(out: &mut Vec<u8>, text: &[u8], separators: &[u8]) {
    for (index, word) in text.split(|&byte| byte == b'+').enumerate() {
        out.extend((index > 0).then_some(b' '));
        for byte in percent_decode(word) {
            match separators.contains(&byte) {
                true => out.extend([b'%', byte ^ 0x40]),
                false => out.push(byte),
            }
        }
    }
}
