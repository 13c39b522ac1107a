//! The file store on a disk that fails, and what it leaves there.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use actix_web_idempotency::{RecordId, store::Claim};
use futures_util::{StreamExt, stream};
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::{Resource, Rlimit, Signal, getrlimit, prlimit},
};
use sha1::{Digest, Sha1};

use crate::support::{
    Backend, Process, copy_of_test_server, pause, stored_files, test_server, tree, unprivileged,
    until,
};

/// Makes the process's writes fail past this size, as on a full disk.
fn limit_files(server: &Process, size: Option<u64>) {
    let maximum = getrlimit(Resource::Fsize).maximum;
    prlimit(Some(server.pid()), Resource::Fsize, Rlimit { current: size.or(maximum), maximum })
        .unwrap();
}

fn bucket(dir: &Path, id: &str) -> PathBuf {
    let digest = hex::encode(Sha1::digest(id));
    dir.join(format!("index-v5/{}/{}/{}", &digest[..2], &digest[2..4], &digest[4..]))
}

#[actix_web::test]
async fn a_full_disk_refuses_new_keys_and_loses_no_response() {
    let backend = Backend::file().await;
    let server = backend.process(&[]).await;
    let old = server.order("old").await.ran(201);
    let small = server.hold(server.order("small")).await;
    let large = server.hold(server.order("large").doing("size=100000")).await;

    // With no room at all, and with room for part of a trace.
    for size in [0, 50] {
        limit_files(&server, Some(size));
        server.order("new").await.refused(503, "store_unavailable");
        server.order("old").await.replays(&old);
    }
    // Room for the small record's start, and for the large one's line but not its content.
    limit_files(&server, Some(600));
    server.open_gate().await;
    let (small, large) =
        (small.await.unwrap().unwrap().ran(201), large.await.unwrap().unwrap().ran(201));
    assert_eq!([&small, &large].map(|r| r.header("x-outcome").unwrap()), ["record_failed"; 2]);

    limit_files(&server, None);
    server.order("small").await.replays(&small);
    server.order("large").await.replays(&large);
    server.order("new").await.ran(201);
    assert_eq!(server.runs().await, 4);
}

#[actix_web::test]
async fn a_kill_in_the_middle_of_a_record_is_an_interruption() {
    let backend = Backend::file().await;
    let server = backend.process(&[]).await;
    limit_files(&server, Some(600));
    server.order("small").await.ran(201);
    server.order("large").doing("size=100000").await.ran(201);
    drop(server);
    let shop = backend.shop();
    for key in ["small", "large"] {
        let done = shop.order(key).await.recovered(201);
        shop.order(key).await.replays(&done);
    }
}

#[actix_web::test]
async fn a_read_only_directory_refuses_and_recovers() {
    let dir = tempfile::tempdir().unwrap();
    let (program, store) = (copy_of_test_server(dir.path()), dir.path().join("store"));
    let start =
        async || Process::start(unprivileged(&program, dir.path()).env("STORE", &store)).await;
    let set_mode = |folder: &str, mode| {
        fs::set_permissions(store.join(folder), Permissions::from_mode(mode)).unwrap()
    };
    let server = start().await;
    let old = server.order("old").await.ran(201);

    set_mode("locks", 0o500);
    server.order("new").await.refused(503, "store_unavailable");
    server.order("old").await.replays(&old);
    let mut second = start().await;
    assert!(!second.exit().await.success() && second.output().contains("Permission denied"));
    set_mode("locks", 0o700);

    // A record that cannot move into the index is served from its lockfile, and moves later.
    set_mode("index-v5", 0o500);
    let new = server.order("new").await.ran(201);
    server.order("new").await.replays(&new);
    set_mode("index-v5", 0o700);
    server.order("new").await.replays(&new);
    assert_eq!(stored_files(&store.join("locks")), [] as [PathBuf; 0]);
    assert_eq!(server.runs().await, 2);
}

#[actix_web::test]
async fn a_directory_that_has_gone_is_not_an_empty_one() {
    let backend = Backend::file().await;
    let (shop, away) = (backend.shop(), backend.dir().with_file_name("away"));
    let first = shop.order("k").await.ran(201);
    fs::rename(backend.dir(), &away).unwrap();
    shop.order("k").await.refused(503, "store_unavailable");
    // As an unmounted volume leaves it.
    fs::create_dir(backend.dir()).unwrap();
    shop.order("k").await.refused(503, "store_unavailable");
    fs::remove_dir_all(backend.dir()).unwrap();
    fs::rename(&away, backend.dir()).unwrap();
    shop.order("k").await.replays(&first);
}

#[actix_web::test]
async fn damage_is_a_failure_and_never_a_miss() {
    for script in ["", "size=100000", "disposition=Unknown"] {
        let backend = Backend::file().await;
        let shop = backend.shop();
        let first = shop.order("k").doing(script).await.ran(201);
        for file in stored_files(backend.dir()) {
            let intact = fs::read(&file).unwrap();
            let flipped =
                |at: usize| [&intact[..at], &[intact[at] ^ 0x80], &intact[at + 1..]].concat();
            let mut damages =
                vec![flipped(intact.len() - 40), intact[..40].to_vec(), vec![0; intact.len()]];
            if !file.parent().unwrap().ends_with("locks") {
                damages.extend([Vec::new(), intact[..intact.len() - 1].to_vec()]);
            }
            for damaged in damages {
                fs::write(&file, damaged).unwrap();
                shop.order("k").await.refused(503, "store_unavailable");
            }
            fs::write(&file, intact).unwrap();
        }
        assert_eq!(shop.runs().await, 1);
        assert_eq!(shop.order("k").await.status, 201);

        let id = first.header("x-record").unwrap();
        fs::write(bucket(backend.dir(), id), "damaged").unwrap();
        assert!(backend.builder().build().unwrap().forget(id.parse().unwrap()).await.unwrap());
        shop.order("k").await.ran(201);
    }
}

#[actix_web::test]
async fn blocked_file_operations_do_not_stall_the_worker() {
    let backend = Backend::file().await;
    let server = backend.process(&[("WORKERS", "1")]).await;
    let released = server.order("k").doing("status=429").await;
    // Opening a FIFO blocks until the other end is opened.
    let fifo = bucket(backend.dir(), released.header("x-record").unwrap());
    fs::create_dir_all(fifo.parent().unwrap()).unwrap();
    mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();

    let blocked = tokio::spawn(server.order("k").into_future());
    pause(200).await;
    server.unkeyed().await.ran(201);
    server.order("other").await.ran(201);
    assert!(!blocked.is_finished());
    blocked.await.unwrap().refused(503, "store_unavailable");

    // The claim now wins, too late for its request. That must not look like an interruption.
    let moved = fifo.with_file_name("moved");
    fs::rename(&fifo, &moved).unwrap();
    drop(fs::File::options().read(true).write(true).open(&moved).unwrap());
    fs::remove_file(moved).unwrap();
    server.order("k").await.ran(201);
}

#[actix_web::test]
async fn nothing_is_readable_in_the_store_or_the_log() {
    let backend = Backend::file().await;
    let server = backend.process(&[]).await;
    let mut secrets =
        vec!["hidden-key".to_owned(), "hidden-user".to_owned(), "hidden-body".to_owned()];
    for (index, script) in
        ["", "size=100000", "as=events", "disposition=Unknown"].iter().enumerate()
    {
        let call = server
            .order(&format!("hidden-key-{index}"))
            .user("hidden-user")
            .body("\"hidden-body\"");
        let reply = call.clone().doing(script).await.ran(201);
        secrets.extend([
            reply.json()["sha"].as_str().unwrap().to_owned(),
            reply.header("location").unwrap().to_owned(),
        ]);
        call.body("other").await.refused(422, "key_reused");
    }

    let output = server.output();
    let mut texts: Vec<_> =
        output.lines().filter(|line| line.starts_with('[')).map(Vec::from).collect();
    for file in stored_files(backend.dir()) {
        let content = fs::read(file).unwrap();
        let decoded = content
            .split(|&byte| byte == b'"')
            .flat_map(|text| base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text));
        texts.extend(decoded.chain([content.clone()]));
    }
    for text in texts.iter().map(|text| String::from_utf8_lossy(text)) {
        assert!(!secrets.iter().any(|secret| text.contains(secret)), "{text}");
    }
    for path in tree(backend.dir().parent().unwrap()) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[actix_web::test]
async fn the_directory_is_a_cacache() {
    let backend = Backend::file().await;
    let reply = backend.shop().order("k").doing("size=100000").await;
    let id = reply.header("x-record").unwrap();
    assert!(cacache::read_sync(backend.dir(), id).unwrap().len() > 100_000);
    // cacache and the store agree on where an entry lives.
    cacache::write_sync(backend.dir(), "their-key", "x").unwrap();
    assert!(bucket(backend.dir(), id).is_file() && bucket(backend.dir(), "their-key").is_file());
}

#[actix_web::test]
async fn the_sweep_takes_what_has_expired_and_nothing_else() {
    let backend = Backend::file().await;
    let (shop, brief) = (backend.shop(), backend.process(&[("TTL", "1")]).await);
    let kept = [shop.order("small").await, shop.order("large").doing("size=100000").await];
    let held = brief.hold(brief.order("held")).await;
    let lasting = tree(backend.dir());

    for script in ["", "size=100000", "disposition=Unknown", "status=429"] {
        brief.order(&format!("k{script}")).doing(script).await;
    }
    fs::write(backend.dir().join("locks").join("0".repeat(64)), "").unwrap();
    let is_swept = async || {
        tree(backend.dir()).iter().all(|p| lasting.contains(p) || p.ends_with("sweep.lock"))
    };
    until("only the live entries are left", is_swept).await;

    assert!(lasting.iter().all(|path| path.exists()));
    shop.order("small").await.replays(&kept[0]);
    shop.order("large").await.replays(&kept[1]);
    brief.open_gate().await;
    held.await.unwrap().unwrap().ran(201);
}

#[actix_web::test]
async fn many_keys_leave_no_lock_behind_and_the_sweep_spares_renewed_ones() {
    let backend = Backend::file().await;
    let (count, store) = (3000_u32, &backend.store);
    let id =
        |index: u32| RecordId::from(<[u8; 32]>::from(sha2::Sha256::digest(index.to_be_bytes())));
    let record = async |index, ttl| {
        let mut hold = None;
        until("the key is free", async || match store.claim(id(index), b"", ttl).await.unwrap() {
            Claim::Won(won) => hold.replace(won).is_none(),
            _ => false,
        })
        .await;
        hold.unwrap().complete("record".into(), ttl).await.unwrap();
    };
    let (moment, hour) = (Duration::from_millis(1), Duration::from_secs(3600));
    stream::iter(0..count).for_each_concurrent(16, |index| record(index, moment)).await;
    // These race with the sweep for their expired records.
    stream::iter((0..count).step_by(10)).for_each_concurrent(4, |index| record(index, hour)).await;

    let mut left = usize::MAX;
    while left > count.div_ceil(10) as usize {
        let before = left;
        until("the sweep gets further", async || {
            pause(200).await;
            left = stored_files(backend.dir()).len();
            left < before
        })
        .await;
    }
    for index in (0..count).step_by(10) {
        assert!(matches!(store.claim(id(index), b"", hour).await, Ok(Claim::Recorded(_))));
    }
    assert_eq!(tree(&backend.dir().join("locks")), [] as [PathBuf; 0]);
}

/// A server under strace, and the file that its calls go to.
async fn traced(backend: &Backend, options: &[&str]) -> (Process, PathBuf) {
    let log = backend.owner.downcast_ref::<tempfile::TempDir>().unwrap().path().join("trace");
    let mut strace = Command::new("strace");
    // `-D` makes the server our child, so that killing it ends both.
    strace
        .args(["-D", "-f", "-y", "-ttt", "-o"])
        .arg(&log)
        .args(options)
        .arg(test_server().get_program());
    (Process::start(strace.env("STORE", &backend.place).env("WORKERS", "1")).await, log)
}

const CALLS: &str = "trace=fsync,fdatasync,syncfs,write,writev,sendto,rename,renameat,renameat2";

#[actix_web::test]
#[ignore = "needs strace"]
async fn durable_syncs_claim_record_and_folders_before_going_on() {
    let backend = Backend::durable().await;
    let (server, log) = traced(&backend, &["-e", CALLS]).await;
    let reply = server.order("k").doing("size=100000").await.ran(201);
    until("the trace is written", async || {
        fs::read_to_string(&log).unwrap().contains("HTTP/1.1 201")
    })
    .await;

    let (id, trace) = (reply.header("x-record").unwrap(), fs::read_to_string(&log).unwrap());
    let bucket = bucket(Path::new("store"), id);
    let synced = |path: &Path| ["sync(".to_owned(), format!("{}>", path.display())];
    let lockfile = Path::new("locks").join(id);
    let mut steps = vec![
        synced(&lockfile),
        synced(Path::new("store/locks")),
        ["write(".into(), "start k".into()],
    ];
    steps.extend([
        ["sync(".into(), "content-v2/sha256/".into()],
        synced(&lockfile),
        ["rename".into(), id.into()],
    ]);
    steps.extend(bucket.ancestors().take(4).map(synced));
    steps.push(["HTTP/1.1".into(), "201".into()]);
    let mut lines = trace.lines();
    for step in steps {
        assert!(
            lines.any(|line| step.iter().all(|part| line.contains(part))),
            "no {step:?} in\n{trace}"
        );
    }
}

#[actix_web::test]
#[ignore = "needs strace"]
async fn the_default_syncs_within_a_second() {
    let backend = Backend::file().await;
    let (server, log) = traced(&backend, &["-e", CALLS]).await;
    let reply = server.order("k").await.ran(201);
    let bucket = bucket(Path::new("store"), reply.header("x-record").unwrap());
    let time_of = |parts: &[&str]| {
        let trace = fs::read_to_string(&log).unwrap();
        let line = trace.lines().find(|line| parts.iter().all(|part| line.contains(part)))?;
        line.split_whitespace().nth(1)?.parse::<f64>().ok()
    };
    for path in bucket.ancestors().take(4).map(|path| format!("{}>", path.display())) {
        until("the record is synced", async || time_of(&["fsync(", &path]).is_some()).await;
        assert!(
            time_of(&["fsync(", &path]).unwrap() - time_of(&["rename", "index-v5"]).unwrap() < 1.0
        );
    }

    futures_util::future::join_all((0..100).map(|n| server.order(&n.to_string()).into_future()))
        .await;
    until("a burst is synced in one call", async || time_of(&["syncfs("]).is_some()).await;
}

#[actix_web::test]
#[ignore = "needs strace"]
async fn a_disk_that_hangs_after_the_handler_stalls_nothing_and_loses_nothing() {
    let backend = Backend::file().await;
    let id =
        backend.shop().order("k").doing("status=429").await.header("x-record").unwrap().to_owned();
    let lockfile = backend.dir().join("locks").join(id);
    let options = ["-P", lockfile.to_str().unwrap(), "-e", "inject=write:delay_enter=3s"];
    let (server, _) = traced(&backend, &options).await;

    let first = server.hold(server.order("k")).await;
    server.open_gate().await;
    for _ in 0..5 {
        pause(20).await;
        server.unkeyed().await.ran(201);
    }
    assert!(!first.is_finished());
    let first = first.await.unwrap().unwrap().ran(201);
    server.signal(Signal::KILL);
    backend.shop().order("k").await.replays(&first);
}
