//! Sorts an object's members, or a form's fields, by name.

/// Up to this many are compared directly.
const FEW: usize = 12;
const INDEX_BITS: u32 = 21;
/// How much of a name fits into a word, beside its length and its index.
const STEP: usize = 5;
/// The most that `Member::copy` writes past a member's end.
pub(super) const SHORT: usize = 32;

/// Places in a buffer. It has at most a few MiB.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) start: u32,
    pub(super) name_end: u32,
    pub(super) end: u32,
}

impl Member {
    fn name<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[self.start as usize..self.name_end as usize]
    }

    pub(super) fn range(&self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }

    #[inline(always)]
    pub(super) fn copy(&self, text: &[u8], target: &mut Vec<u8>) {
        let (range, before) = (self.range(), target.len());
        // A copy of a fixed length needs no call.
        match text[range.start..].first_chunk::<SHORT>() {
            Some(chunk) if range.len() <= SHORT => {
                target.extend_from_slice(chunk);
                target.truncate(before + range.len());
            }
            _ => target.extend_from_slice(&text[range]),
        }
    }

    /// The next few bytes of the name, padded with zeros, and how many are left, up to one more.
    fn word(&self, text: &[u8], offset: usize) -> u64 {
        let length = (self.name(text).len() - offset).min(STEP + 1);
        let rest = &text[self.start as usize + offset..];
        let padded = || std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
        let bytes = u64::from_be_bytes(rest.first_chunk().copied().unwrap_or_else(padded));
        (bytes & !(u64::MAX >> (8 * length))) >> (64 - 8 * STEP) << 3 | length as u64
    }
}

#[derive(Default)]
pub(super) struct Sorted {
    pub(super) has_changed: bool,
    pub(super) has_repeat: bool,
}

/// Stable: the order of a repeated name decides which value the app reads.
#[inline]
pub(super) fn sort(text: &[u8], members: &mut [Member]) -> Sorted {
    if members.len() > FEW {
        return sort_many(text, members);
    }
    let mut sorted = Sorted::default();
    for next in 1..members.len() {
        let (member, mut place) = (members[next], next);
        while place > 0 {
            // Not `cmp` on slices, whose call costs more than these few bytes.
            let order = members[place - 1].name(text).iter().cmp(member.name(text));
            sorted.has_repeat |= order.is_eq();
            if order.is_le() {
                break;
            }
            (members[place], place, sorted.has_changed) = (members[place - 1], place - 1, true);
        }
        members[place] = member;
    }
    sorted
}

/// Sorts words that hold a few bytes of each name, and then each run of equals by the next few. That
/// is several times faster than comparing the names where they lie.
fn sort_many(text: &[u8], members: &mut [Member]) -> Sorted {
    let index_of = |word: u64| word as usize & ((1 << INDEX_BITS) - 1);
    let (mut words, mut has_repeat) = (Vec::from_iter(0..members.len() as u64), false);
    let mut runs = vec![(0..words.len(), 0)];
    while let Some((run, offset)) = runs.pop() {
        let mut start = run.start;
        let run = &mut words[run];
        for word in &mut *run {
            let index = index_of(*word);
            *word = members[index].word(text, offset) << INDEX_BITS | index as u64;
        }
        run.sort_unstable();
        for equals in run.chunk_by(|a, b| a >> INDEX_BITS == b >> INDEX_BITS) {
            match equals {
                [_] => {}
                [first, ..] if (first >> INDEX_BITS) & 7 > STEP as u64 => {
                    runs.push((start..start + equals.len(), offset + STEP))
                }
                _ => has_repeat = true,
            }
            start += equals.len();
        }
    }
    let has_changed = !words.is_sorted_by_key(|word| index_of(*word));
    if has_changed {
        let sorted = Vec::from_iter(words.iter().map(|word| members[index_of(*word)]));
        members.copy_from_slice(&sorted);
    }
    Sorted { has_changed, has_repeat }
}
