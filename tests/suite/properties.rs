//! Seeded properties of keys, fingerprints and stored bytes, through the middleware.

use std::sync::Arc;

use actix_web::{
    App,
    dev::Payload,
    http::header::HeaderValue,
    rt::System,
    test::{TestRequest, call_service, init_service},
    web::{self, Bytes},
};
use actix_web_idempotency::Idempotent;
use futures_util::{StreamExt, stream};
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::support::{Spy, form, shop};

#[derive(Clone)]
struct Request {
    key: Vec<u8>,
    query: String,
    media_type: String,
    body: Vec<u8>,
    chunk_size: usize,
    script: &'static str,
}

fn request(media_type: &str, body: impl Into<Vec<u8>>) -> Request {
    let (media_type, body) = (media_type.to_owned(), body.into());
    Request {
        key: b"k".into(),
        query: String::new(),
        media_type,
        body,
        chunk_size: usize::MAX,
        script: "",
    }
}

/// The status of each request, with 0 for a replay.
fn send(store: &Arc<Spy>, requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    System::new().block_on(async {
        let app =
            (App::new().app_data(Idempotent).app_data(web::Data::new(shop::State::default())))
                .wrap(shop::builder().scope(|_| Some("all")).store(store.clone()))
                .default_service(web::to(shop::handle));
        let (app, mut statuses) = (init_service(app).await, Vec::new());
        for Request { key, query, media_type, body, chunk_size, script } in requests {
            let head = TestRequest::post()
                .uri(&format!("/?{query}"))
                .insert_header(("idempotency-key", HeaderValue::from_bytes(&key).unwrap()))
                .insert_header(("content-type", media_type))
                .insert_header(("x-do", script));
            let chunks: Vec<_> =
                body.chunks(chunk_size).map(|c| Ok(Bytes::copy_from_slice(c))).collect();
            let payload = Payload::from(stream::iter(chunks).boxed_local());
            let response = call_service(&app, head.to_request().replace_payload(payload).0).await;
            let is_replay = response.headers().contains_key("idempotency-replayed");
            statuses.push(if is_replay { 0 } else { response.status().as_u16() });
        }
        statuses
    })
}

fn is_same(first: Request, retry: Request) -> bool {
    match send(&Spy::new(), [first, retry])[..] {
        [201, 0] => true,
        [201, 422] => false,
        ref other => panic!("{other:?}"),
    }
}

/// From a small alphabet, so that two values are often nearly the same.
#[derive(Clone, Debug, PartialEq)]
enum Json {
    Literal(&'static str),
    Text(String),
    Array(Vec<Json>),
    Object(std::collections::BTreeMap<String, Json>),
}

fn json() -> impl Strategy<Value = Json> {
    const TEXT: &str = "[a1\"\\\\é😀\n#:,\\]ÿ]{0,2}";
    let literals = [
        "null",
        "true",
        "false",
        "0",
        "-0",
        "1",
        "11",
        "1.0",
        "1e0",
        "1E0",
        "1e999",
        "9007199254740993",
    ];
    let leaf = prop_oneof![
        proptest::sample::select(literals.to_vec()).prop_map(Json::Literal),
        TEXT.prop_map(Json::Text)
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Json::Array),
            btree_map(TEXT, inner, 0..4).prop_map(Json::Object)
        ]
    })
}

impl Json {
    /// With random member order, whitespace and escapes.
    fn write(&self, random: &mut StdRng) -> String {
        let text = match self {
            Self::Literal(text) => (*text).to_owned(),
            Self::Text(text) if random.random() => serde_json::to_string(text).unwrap(),
            Self::Text(text) => format!(
                "\"{}\"",
                String::from_iter(text.encode_utf16().map(|u| format!("\\u{u:04X}")))
            ),
            Self::Array(items) => format!(
                "[{}]",
                Vec::from_iter(items.iter().map(|item| item.write(random))).join(",")
            ),
            Self::Object(members) => {
                let member = |(name, value): (&String, &Self)| {
                    format!("{}:{}", Self::Text(name.clone()).write(random), value.write(random))
                };
                let mut members = Vec::from_iter(members.iter().map(member));
                members.shuffle(random);
                format!("{{{}}}", members.join(","))
            }
        };
        let mut space = || ["", " ", "\r\n", "\t"][random.random_range(0..4)];
        format!("{}{text}{}", space(), space())
    }

    /// Puts `new` in place of some value inside this one.
    fn replace(&mut self, new: Self, random: &mut StdRng) {
        let mut children: Vec<_> = match self {
            Self::Array(items) => items.iter_mut().collect(),
            Self::Object(members) => members.values_mut().collect(),
            _ => Vec::new(),
        };
        children.shuffle(random);
        match children.pop().filter(|_| random.random_ratio(4, 5)) {
            Some(child) => child.replace(new, random),
            None => *self = new,
        }
    }
}

fn part() -> impl Strategy<Value = (String, Vec<u8>)> {
    let head = "name=\"[ab]\"(; filename=\"[ab]\"|; filename\\*=UTF-8''[ab])?(\r\nContent-Type: text/[ab])?";
    (head, "[a\r\n-]{0,6}".prop_map(String::into_bytes))
}

fn form_request(boundary: &str, parts: &[(String, Vec<u8>)]) -> Request {
    request(&format!("multipart/form-data; boundary=\"{boundary}\""), form(boundary, parts))
}

type Field = (Vec<u8>, Option<Vec<u8>>);

/// From a small alphabet of bytes that mean something in a query.
fn field() -> impl Strategy<Value = Field> {
    let text = |least| vec(proptest::sample::select(&b"ab +%&=2\xfe\xff"[..]), least..3);
    (text(1), proptest::option::of(text(0)))
}

fn has_repeat(fields: &[Field]) -> bool {
    fields.iter().enumerate().any(|(index, field)| fields[..index].iter().any(|f| f.0 == field.0))
}

/// With random escapes, as a query or as a form.
fn fields_request(fields: &[Field], is_query: bool, random: &mut StdRng) -> Request {
    let mut escape = |text: &[u8], is_value| {
        String::from_iter(text.iter().map(|&byte| match (byte, random.random_range(0..3)) {
            (b' ', 0) => "+".to_owned(),
            (b'=', 0) if is_value => "=".to_owned(),
            (b'a' | b'b' | b'2', 0) => char::from(byte).to_string(),
            (_, 1) => format!("%{byte:02x}"),
            _ => format!("%{byte:02X}"),
        }))
    };
    let written = fields.iter().map(|(name, value)| match value {
        Some(value) => format!("{}={}", escape(name, false), escape(value, true)),
        None => escape(name, false),
    });
    let text = Vec::from_iter(written).join("&");
    match is_query {
        true => Request { query: text, ..request("text/plain", "") },
        false => request("application/x-www-form-urlencoded", text),
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_key_is_1_to_255_visible_characters(key in prop_oneof!["[!-~]{0,3}", "[!-~]{250,260}", "[ -~\té]{1,8}"]) {
        let is_valid = (1..=255).contains(&key.len()) && key.bytes().all(|byte| (0x21..=0x7e).contains(&byte));
        let request = Request { key: key.into(), ..request("text/plain", "") };
        prop_assert_eq!(send(&Spy::new(), [request.clone(), request]), if is_valid { [201, 0] } else { [400, 400] });
    }

    #[test]
    fn keys_are_compared_byte_for_byte(a in "[aA\"]{1,3}", b in "[aA\"]{1,3}") {
        let with = |key: &str| Request { key: key.into(), ..request("text/plain", "") };
        prop_assert_eq!(send(&Spy::new(), [with(&a), with(&b)])[1] == 0, a == b);
    }

    #[test]
    fn json_matches_exactly_when_its_value_does(value in json(), new in json(), seed: u64, chunk_size in 1..50_usize) {
        let mut changed = value.clone();
        let random = &mut StdRng::seed_from_u64(seed);
        changed.replace(new, random);
        let mut written = |value: &Json| request("application/vnd.shop+json", value.write(random));
        let (first, retry, other) = (written(&value), written(&value), written(&changed));
        let retry = Request { chunk_size, ..retry };
        prop_assert!(is_same(first.clone(), retry));
        prop_assert_eq!(is_same(first, other), value == changed);
    }

    #[test]
    fn a_form_matches_exactly_when_its_parts_do(
        parts in vec(part(), 1..4), new in part(), place: Index, boundaries in ["[b-z=' ]{0,60}[b-z]", "[b-z]{1,70}"], chunk_size in 1..200_usize,
    ) {
        let first = form_request(&boundaries[0], &parts);
        let retry = Request { chunk_size, ..form_request(&boundaries[1], &parts) };
        prop_assert!(is_same(first.clone(), retry));
        let [mut head, mut data, mut order] = [(); 3].map(|()| parts.clone());
        (place.get_mut(&mut head).0, place.get_mut(&mut data).1) = new;
        order.rotate_left(1);
        for changed in [head, data, order, parts[1..].to_vec()] {
            prop_assert_eq!(is_same(first.clone(), form_request(&boundaries[0], &changed)), parts == changed);
        }
    }

    #[test]
    fn fields_match_exactly_when_they_mean_the_same(fields in vec(field(), 1..5), new in field(), place: Index, is_query: bool, seed: u64) {
        let random = &mut StdRng::seed_from_u64(seed);
        let [mut shuffled, mut name, mut value, mut added] = [(); 4].map(|()| fields.clone());
        shuffled.shuffle(random);
        added.push(new.clone());
        (place.get_mut(&mut name).0, place.get_mut(&mut value).1) = new;
        let meaning = |mut fields: Vec<Field>| {
            if !has_repeat(&fields) {
                fields.sort();
            }
            fields
        };
        for other in [fields.clone(), shuffled, name, value, added, fields[1..].to_vec()] {
            let (first, retry) = (fields_request(&fields, is_query, random), fields_request(&other, is_query, random));
            prop_assert_eq!(is_same(first, retry), meaning(fields.clone()) == meaning(other));
        }
    }

    #[test]
    fn what_does_not_parse_is_compared_as_bytes(
        media_type in "application/json|text/plain|multipart/form-data(; boundary=b)?",
        body in vec(any::<u8>(), 1..100), place: Index, flip in 1..=255_u8, chunk_size in 1..50_usize,
    ) {
        let first = request(&media_type, [b"--b\r\n\r\n", &body[..], b"\r\n\r\nx\r\n--b--"].concat());
        let mut other = first.clone();
        *place.get_mut(&mut other.body) ^= flip;
        let retry = Request { chunk_size, ..first.clone() };
        prop_assert!(is_same(first.clone(), retry) && !is_same(first, other));
    }

    #[test]
    fn damaged_bytes_are_never_a_miss(is_trace: bool, place: Index, flip in 1..=255_u8, kind in 0..4, noise in vec(any::<u8>(), 2..80)) {
        let (store, request) = (Spy::new(), request("text/plain", "x"));
        send(&store, [Request { script: if is_trace { "disposition=Unknown" } else { "" }, ..request.clone() }]);
        *store.tamper.lock().unwrap() = Some(Box::new(move |bytes| match kind {
            0 => *place.get_mut(bytes) ^= flip,
            // A trace cut to its first byte is a valid one, of a streamed upload.
            1 => bytes.truncate(Some(place.index(bytes.len())).filter(|&n| n != 1).unwrap_or(0)),
            2 => bytes.push(flip),
            _ => bytes.clone_from(&noise),
        }));
        let status = send(&store, [request])[0];
        prop_assert!(status == 503 || (is_trace && status == 422), "{status}");
    }
}

#[test]
fn json_that_is_too_deep_or_too_large_is_compared_as_bytes() {
    let nested = |depth, inside| {
        request("application/json", "[".repeat(depth) + inside + &"]".repeat(depth))
    };
    assert!(is_same(nested(128, "1"), nested(128, " 1")));
    assert!(!is_same(nested(129, "1"), nested(129, " 1")));
    assert!(is_same(nested(400_000, "1"), nested(400_000, "1")));

    let padded = |size: usize| request("application/json", "1".to_owned() + &" ".repeat(size - 1));
    assert!(is_same(padded(1), padded(1 << 20)));
    assert!(!is_same(padded(1), padded((1 << 20) + 1)));
}

#[test]
fn an_empty_form_matches_only_an_empty_form() {
    assert!(is_same(form_request("a", &[]), form_request("other", &[])));
    let after_a_false_end = |value: &str| {
        let mut request = form_request("B", &[("name=\"a\"".to_owned(), value.into())]);
        request.body.splice(..0, *b"x--B--\r\n");
        request
    };
    assert!(!is_same(after_a_false_end("10"), after_a_false_end("99")));
}
