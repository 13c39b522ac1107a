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
    Backend, Process, copy_of_test_server, pause, run, stored, stored_files, test_server, tree,
    unprivileged, until,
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
    limit_files(&server, Some(400));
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
    assert_eq!(tree(&store.join("locks")), [] as [PathBuf; 0]);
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
    for file in tree(backend.dir()).iter().filter(|path| path.is_file()) {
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
    let lasting = stored(backend.dir());

    for script in ["", "size=100000", "disposition=Unknown", "status=429"] {
        brief.order(&format!("k{script}")).doing(script).await;
    }
    fs::write(backend.dir().join("locks").join("0".repeat(64)), "").unwrap();
    let is_swept = async || stored(backend.dir()).iter().all(|path| lasting.contains(path));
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

#[actix_web::test]
async fn folders_that_a_cleaner_removed_come_back() {
    let backend = Backend::file().await;
    let shop = backend.shop();
    for script in ["status=429", "", "size=100000", "status=500"] {
        shop.runs().await;
        run(Command::new("find")
            .arg(backend.dir())
            .args("-mindepth 1 -type d -empty -delete".split(' ')));
        let first = shop.order(&format!("k{script}")).doing(script).await;
        assert!(["released", "recorded", "unknown"].contains(&first.header("x-outcome").unwrap()));
        assert_eq!(shop.order(&format!("k{script}")).await.is_replay(), first.status == 201);
    }
    assert_eq!(shop.runs().await, 6);
}

#[actix_web::test]
async fn a_damaged_entry_leaves_once_any_ttl_would_have_ended() {
    for (script, is_asked_for) in [("", true), ("size=100000", false), ("status=500", false)] {
        let backend = Backend::file().await;
        let server = backend.process(&[("TTL", "2")]).await;
        server.order("k").doing(script).await;
        for file in stored_files(backend.dir())
            .iter()
            .filter(|file| !file.starts_with(backend.dir().join("content-v2")))
        {
            fs::write(file, if script == "status=500" { "damaged" } else { "" }).unwrap();
        }
        server.order("k").await.refused(503, "store_unavailable");
        if is_asked_for {
            pause(2100).await;
        } else {
            until("the files are gone", async || stored_files(backend.dir()).is_empty()).await;
        }
        server.order("k").await.ran(201);
    }
}

#[actix_web::test]
async fn a_lockfile_does_not_grow_with_its_interruptions() {
    let backend = Backend::unsynced().await;
    let (id, mut sizes) = (RecordId::from([1; 32]), std::collections::HashSet::new());
    let Ok(Claim::Won(mut hold)) =
        backend.store.claim(id, b"trace", Duration::from_secs(600)).await
    else {
        panic!()
    };
    for _ in 0..10_000 {
        hold.abandon().await.unwrap();
        let dir = Path::new(backend.place.trim_start_matches("unsynced://"));
        sizes.insert(dir.join("locks").join(id.to_string()).metadata().unwrap().len());
        match backend.store.claim(id, b"", Duration::from_secs(600)).await {
            Ok(Claim::Interrupted { hold: next, trace }) if trace == "trace" => hold = next,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(sizes.len(), 1);
}

#[actix_web::test]
async fn under_full_load_the_number_of_files_levels_off() {
    let backend = Backend::file().await;
    let (started, ttl) = (std::time::Instant::now(), Duration::from_secs(1));
    let made = std::cell::RefCell::new(Vec::new());
    let fill = async |_| {
        while started.elapsed().as_secs() < 12 {
            let id = RecordId::from(rand::random::<[u8; 32]>());
            let Ok(Claim::Won(mut hold)) = backend.store.claim(id, b"", ttl).await else {
                panic!()
            };
            hold.complete("record".into(), ttl).await.unwrap();
            made.borrow_mut().push((id, started.elapsed()));
        }
    };
    futures_util::future::join_all((0..32).map(fill)).await;
    let early = made.into_inner().into_iter().filter(|(_, at)| at.as_secs() < 2);
    let left = early.map(|(id, _)| bucket(backend.dir(), &id.to_string()).exists());
    assert_eq!(
        std::collections::HashSet::from_iter(left),
        std::collections::HashSet::from([false])
    );
}

#[actix_web::test]
async fn what_version_1_left_is_swept_too() {
    let dir = tempfile::tempdir().unwrap();
    let write = |id: RecordId, expires: u128| {
        let entry = cacache::WriteOpts::new().time(expires).metadata("AA==".into());
        cacache::index::insert(
            dir.path(),
            &id.to_string(),
            entry.integrity(cacache::Integrity::from(b"")),
        )
        .unwrap();
        bucket(dir.path(), &id.to_string())
    };
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let (expired, live) = (write([1; 32].into(), now), write([2; 32].into(), now + 600_000));
    let _server = Process::start(test_server().env("STORE", dir.path())).await;
    until("the expired record has left", async || !expired.exists()).await;
    assert!(live.exists());
}

#[actix_web::test]
async fn a_recovery_does_not_undo_what_came_later() {
    let backend = Backend::file().await;
    let (doomed, handle) = (backend.process(&[]).await, backend.builder().build().unwrap());
    let forgotten = doomed.order("forgotten").await.ran(201);
    doomed.order("released").doing("status=429").await.ran(429);
    doomed.order("recorded").doing("status=500").await.ran(500);
    assert!(handle.forget(forgotten.header("x-record").unwrap().parse().unwrap()).await.unwrap());
    let recorded = backend.shop().order("recorded").await.recovered(201);
    drop(doomed);

    let next = backend.process(&[]).await;
    next.order("forgotten").await.ran(201);
    next.order("released").await.ran(201);
    next.order("recorded").await.replays(&recorded);
    let journals = async || tree(&backend.dir().join("journals")).len() == 2;
    until("only the living have journals", journals).await;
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
async fn a_request_syncs_twice_before_its_handler_and_before_its_response() {
    let backend = Backend::file().await;
    let (server, log) = traced(&backend, &["-e", CALLS]).await;
    server.order("opens-the-store").await.ran(201);
    for script in ["", "size=100000", "status=500"] {
        server.order(&format!("k{script}")).doing(script).await;
    }
    let trace = || fs::read_to_string(&log).unwrap();
    until("the trace is written", async || trace().contains("HTTP/1.1 500")).await;

    let event = |line: &str| {
        let words = ["sync(", "syncfs(", "\"start k", "HTTP/1.1"];
        words.into_iter().find(|word| line.contains(word))
    };
    let events: Vec<_> =
        trace().lines().filter_map(event).skip_while(|word| *word != "HTTP/1.1").collect();
    assert_eq!(events[1..], ["sync(", "\"start k", "sync(", "HTTP/1.1"].repeat(3));
}

#[actix_web::test]
#[ignore = "needs strace"]
async fn a_failed_sync_is_a_failure_of_the_store() {
    let backend = Backend::file().await;
    let (server, _) = traced(&backend, &["-e", "inject=fdatasync:error=EIO"]).await;
    for _ in 0..3 {
        server.order("k").await.refused(503, "store_unavailable");
    }
    assert_eq!(server.runs().await, 0);

    // Without waiting, the first request cannot know. The next ones are told.
    let backend = Backend::unsynced().await;
    let (server, _) =
        traced(&backend, &["-e", "inject=fdatasync,syncfs:error=EIO:when=1..6"]).await;
    let first = server.order("k").await.ran(201);
    until("the failure shows", async || server.output().contains("checkpoint of")).await;
    server.order("new").await.refused(503, "store_unavailable");
    server.order("k").await.replays(&first);
    server.order("new").settled().await.ran(201);
    server.order("k").await.replays(&first);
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
