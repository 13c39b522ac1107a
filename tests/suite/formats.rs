//! Format version 1, pinned. A failure here means that a deploy would turn retries into second
//! orders: add a migration, and never change the fixture.

use std::{path::Path, process::Command};

use actix_web::http::header::HeaderName;
use sha2::{Digest, Sha256};

use crate::support::{Backend, Call, Server, Spelling, shop};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

/// Each way of storing an operation: its request, and what its handler was told to do.
fn operations(dir: &Path) -> (Vec<Server>, Vec<(Call, &'static str)>) {
    let builder = shop::builder().cache_dir(dir).ttl(u64::MAX);
    let custom = (builder.clone().header(HeaderName::from_static("x-key")))
        .scope(|_| Some("all"))
        .fingerprint(|_, body| body[..1].to_vec());
    let servers = vec![
        Server::shop(builder.clone(), Spelling::Data),
        Server::shop(builder, Spelling::Wrap),
        Server::shop(custom, Spelling::Data),
    ];
    let [data, wrap, custom] = &servers[..] else { unreachable!() };
    let operations = vec![
        (
            data.order("json")
                .to("/orders/7/pay?a=1")
                .body(r#"{"b":[1.0,null,true,false],"a":"é"}"#),
            "",
        ),
        (data.order("bytes").header("content-type", "Text/Plain; charset=utf-8"), "as=binary"),
        (data.order("form").form("x", b"file"), ""),
        (data.order("streamed-form").form("x", &vec![1; 2 << 20]), ""),
        (data.order("streamed").body(vec![1; 2 << 20]), ""),
        (data.order("large"), "size=8200"),
        (wrap.order("wrapped").method("PUT"), ""),
        (custom.unkeyed().header("x-key", "custom"), ""),
        (data.order("not-kept"), "as=events"),
        (data.order("interrupted"), "disposition=Unknown"),
    ];
    (servers, operations)
}

#[actix_web::test]
async fn a_stored_directory_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    assert!(Command::new("cp").arg("-r").arg(FIXTURE).arg(dir.path()).status().unwrap().success());
    let (_servers, operations) = operations(&dir.path().join("v1"));
    let mut bodies = Sha256::new();
    for (call, script) in operations {
        let reply = call.await;
        match script {
            "as=events" => {
                assert_eq!(reply.refused(410, "response_not_kept").json()["original_status"], 201)
            }
            "disposition=Unknown" => drop(reply.recovered(201)),
            _ => {
                assert!(reply.status == 201 && reply.is_replay(), "{script}: {:?}", reply.body);
                assert_eq!(Vec::from_iter(reply.headers.get_all("x-tag")), ["b", "a", "c"]);
                bodies.update(reply.body);
            }
        }
    }
    assert_eq!(
        hex::encode(bodies.finalize()),
        "d09e0419420697739f41ce64a33aa36bc0dcbb4afb98b29fe7a854920e38c719"
    );
}

#[actix_web::test]
async fn record_ids_and_derived_keys_stay_the_same() {
    let reply = Backend::memory().await.shop().order("k").to("/orders/7/pay").await;
    assert_eq!(
        reply.header("x-record"),
        Some("fa9a20fa82907afb73a70687c346a25e8ac0b8d5fbddeeb8169791104f215962")
    );
    assert_eq!(reply.json()["derived"][0], "a161ce9a-63e6-42e5-ac1b-4fa93bf444ad");
}
