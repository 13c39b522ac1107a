//! Stored fingerprints must never change. These compare the fast code with a plain statement of each rule.

use std::convert::Infallible;

use actix_web::{
    http::header::{ContentDisposition, DispositionParam, HeaderValue},
    web::Bytes,
};
use futures_util::{FutureExt, stream};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use sha2::{Digest, Sha256};

use super::{json, multipart::Form, order};
use crate::digest;

/// Version 1 was written with multer and actix's parser of dispositions.
async fn by_multer(body: Vec<u8>) -> Option<Sha256> {
    let (is_short, mut whole) = (body.len() <= "\r\n--b--\r\n".len(), None);
    let mut form =
        multer::Multipart::new(stream::iter([Ok::<Bytes, Infallible>(body.into())]), "b");
    while let Some(part) = form.next_field().await.ok()? {
        let mut fields = Vec::new();
        let disposition =
            HeaderValue::from_bytes(part.headers().get("content-disposition")?.as_bytes()).ok()?;
        for parameter in ContentDisposition::from_raw(&disposition).ok()?.parameters {
            fields.push(match parameter {
                DispositionParam::Name(text) => (";name", text.into_bytes()),
                DispositionParam::Filename(text) => (";filename", text.into_bytes()),
                DispositionParam::FilenameExt(text) => (";filename*", text.value),
                DispositionParam::Unknown(name, text) => (";", format!("{name}={text}").into()),
                DispositionParam::UnknownExt(name, text) => {
                    (";*", [name.as_bytes(), b"=", &text.value].concat())
                }
            });
        }
        let others = part.headers().iter().filter(|(name, _)| *name != "content-disposition");
        fields.extend(others.map(|(name, value)| (name.as_str(), value.as_bytes().to_vec())));
        fields.sort_by_key(|(name, _)| *name);

        let mut hasher = Sha256::new_with_prefix((fields.len() as u32).to_be_bytes());
        for (name, value) in fields {
            digest::add_field(&mut hasher, name.as_bytes());
            digest::add_field(&mut hasher, &value);
        }
        hasher.update(part.bytes().await.ok()?);
        whole.get_or_insert_with(Sha256::new).update(hasher.finalize());
    }
    whole.or(is_short.then(Sha256::new))
}

fn form() -> impl Strategy<Value = String> {
    let parameter =
        r#"(; ?| ;;)(name|NAME|filename|x|é) ?(=(a|"a;\\"\\é"|""|"a"z| a b )|\*=UTF-8'(en)?'a%20)"#;
    let disposition = format!("[Cc]ontent-Disposition:[ \t]?form-data({parameter}){{0,3}}\r\n");
    let other = "((Content-Type|content-type|1st|X): (a|b|é|) ?\r?\n)?";
    let part = format!("--b[ \t]?\r\n{other}({disposition}){{1,2}}{other}\r\n[a\r\n-]{{0,5}}\r\n");
    proptest::string::string_regex(&format!("(x|\r\n|)({part}){{0,3}}--b--(\r\n|x|)")).unwrap()
}

/// Some JSON, and what it must become.
fn document() -> impl Strategy<Value = (String, Vec<u8>)> {
    let text = |text: &str| [b"\"", text.as_bytes(), b"\xff"].concat();
    let leaf = "a|b{600}".prop_map(move |value| (format!("\"{value}\""), text(&value)));
    leaf.prop_recursive(4, 200, 20, move |inner| {
        let array = vec(inner.clone(), 0..3).prop_map(|items| {
            let (sources, outputs): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            (format!("[{}]", sources.join(",")), [b"[", &outputs.concat()[..], b"]"].concat())
        });
        let object = vec(("(prefix)?[abé]{0,3}", inner), 0..20).prop_map(move |mut members| {
            let sources = Vec::from_iter(
                members.iter().map(|(name, (value, _))| format!("\"{name}\":{value}")),
            );
            members.sort_by_key(|(name, _)| text(name));
            let outputs =
                members.iter().flat_map(|(name, (_, value))| [text(name), value.clone()].concat());
            (
                format!("{{{}}}", sources.join(",")),
                [b'{'].into_iter().chain(outputs).chain([b'}']).collect(),
            )
        });
        prop_oneof![array, object]
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn a_form_is_read_as_in_version_1(
        form in form(), damage in proptest::option::of((any::<prop::sample::Index>(), "[\r\n;=\"*b -]{0,2}")), chunk_size in 1..300_usize,
    ) {
        let mut body = form.into_bytes();
        if let Some((place, text)) = damage {
            let at = place.index(body.len());
            body.splice(at..=at, text.bytes());
        }
        let mut form = Form::new("b", Sha256::new());
        body.chunks(chunk_size).for_each(|chunk| form.update(chunk));
        let expected = by_multer(body).now_or_never().flatten();
        prop_assert_eq!(form.finish().map(|(hasher, _)| hasher.finalize()), expected.map(Sha256::finalize));
    }

    #[test]
    fn members_are_sorted_at_every_size_and_depth((source, expected) in document()) {
        prop_assert_eq!(json::canonical(source.as_bytes()), Some(expected));
    }

    #[test]
    fn the_sort_is_stable_and_notices_repeats(names in vec("(aaaaa){0,2}[a\0b]{0,6}", 0..40)) {
        let (text, mut start) = (names.concat(), 0);
        let mut members = Vec::from_iter(names.iter().enumerate().map(|(index, name)| {
            start += name.len() as u32;
            order::Member { start: start - name.len() as u32, name_end: start, end: index as u32 }
        }));
        let sorted = order::sort(text.as_bytes(), &mut members);
        let mut expected = Vec::from_iter(0..names.len());
        expected.sort_by_key(|index| &names[*index]);
        prop_assert_eq!(sorted.has_changed, !expected.is_sorted());
        prop_assert_eq!(sorted.has_repeat, expected.windows(2).any(|pair| names[pair[0]] == names[pair[1]]));
        prop_assert_eq!(Vec::from_iter(members.iter().map(|member| member.end as usize)), expected);
    }
}

#[test]
fn a_window_of_nothing_but_preamble_or_headers_ends_a_form() {
    let parses = |preamble: usize, header: usize| {
        let (preamble, header) = ("p".repeat(preamble), "h".repeat(header));
        let mut form = Form::new("b", Sha256::new());
        let part =
            format!("--b\r\nContent-Disposition: form-data; name=a\r\nX: {header}\r\n\r\n\r\n");
        form.update(
            format!("{preamble}--b\r\nContent-Disposition: form-data\r\n\r\n\r\n{part}--b--")
                .as_bytes(),
        );
        form.finish().is_some()
    };
    assert_eq!(
        [parses(65_000, 1), parses(65_536, 1), parses(0, 130_000), parses(0, 132_000)],
        [true, false, true, false]
    );
}
