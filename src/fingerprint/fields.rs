//! One spelling for a query or a urlencoded form, whatever its escapes and the order of its fields.

use super::order::{self, Member, SHORT};

/// The bytes that do not stand for themselves.
const SPECIAL: [bool; 256] = {
    let mut table = [false; 256];
    (table[b'&' as usize], table[b'=' as usize], table[b'+' as usize], table[b'%' as usize]) =
        (true, true, true, true);
    table
};

/// Each field is `name&` or `name=value&`, decoded. A decoded byte that would be a separator stays
/// escaped. It works on bytes, so that two escapes that are not UTF-8 stay apart.
pub(super) fn canonical(mut text: &[u8]) -> Vec<u8> {
    let (mut out, mut fields) = (Vec::with_capacity(text.len() + 1), Vec::new());
    let (mut start, mut name_end) = (0, None);
    let mut end_field = |out: &mut Vec<u8>, name_end: Option<u32>| {
        let end = out.len() as u32 + 1;
        fields.push(Member { start, name_end: name_end.unwrap_or(end - 1), end });
        out.push(b'&');
        start = end;
    };
    while let [byte, rest @ ..] = text {
        text = rest;
        match *byte {
            byte if !SPECIAL[usize::from(byte)] => out.push(byte),
            b'&' => end_field(&mut out, name_end.take()),
            b'+' => out.push(b' '),
            b'=' => {
                name_end.get_or_insert(out.len() as u32);
                out.push(b'=');
            }
            _ => {
                let mut decoded = [b'%'];
                if let Some((digits, rest)) = text.split_first_chunk::<2>()
                    && let mut byte = [0]
                    && hex::decode_to_slice(digits, &mut byte).is_ok()
                {
                    (decoded, text) = (byte, rest);
                }
                match decoded[0] {
                    b'=' if name_end.is_some() => out.push(b'='),
                    byte @ (b'%' | b'&' | b'=') => out.extend([b'%', byte ^ 0x40]),
                    byte => out.push(byte),
                }
            }
        }
    }
    end_field(&mut out, name_end);

    // Where a name repeats, the order can say which values belong together. Few distinct names are this
    // short, so a crowd of them needs no sort to tell.
    if fields.iter().filter(|field| field.name_end - field.start <= 2).count() > 1 + 256 + 256 * 256
    {
        return out;
    }
    let sorted = order::sort(&out, &mut fields);
    if sorted.has_repeat || !sorted.has_changed {
        return out;
    }
    let mut in_order = Vec::with_capacity(out.len() + SHORT);
    fields.iter().for_each(|field| field.copy(&out, &mut in_order));
    in_order
}
