//! Power cuts at random instants, under load from three processes. `CRASH_CUTS` sets their number.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    fs::{self, File},
    io::Write,
    thread,
};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::{ledger::Ledger, parameter, volume::Volume};
use crate::support::{Process, Reply, pause, test_server};

#[actix_web::test]
#[ignore = "needs root"]
async fn no_power_cut_loses_a_response_or_hides_a_run() {
    assert_eq!(faults("", parameter("CRASH_CUTS", 6)).await, [] as [String; 0]);
}

#[actix_web::test]
#[ignore = "needs root"]
async fn without_syncs_one_does() {
    let faults = faults("unsynced://", 4).await;
    println!("{} faults, such as: {:?}", faults.len(), faults.first());
    assert!(!faults.is_empty());
}

async fn faults(scheme: &str, cuts: u64) -> Vec<String> {
    let (volume, mut faults) = (Volume::ext4(), Vec::new());
    let random = RefCell::new(StdRng::seed_from_u64(parameter("CRASH_SEED", 1)));
    let below = |limit: u64| random.borrow_mut().random_range(0..limit);
    let place = format!("{scheme}{}/store", volume.path.display());
    let start = async |ledger: &Ledger| {
        Process::start_with_ledger(test_server().env("STORE", &place), Some(ledger.file())).await
    };
    let (mut keys, mut answered, mut cut_off, mut in_recovery) = (0, 0, 0, 0);

    for cut in 0..cuts {
        let ledger = Ledger::new();
        let servers = join_all((0..3).map(|_| start(&ledger))).await;
        join_all(servers.iter().map(|server| server.runs())).await;
        let neighbour = keep_syncing(&volume);
        let (sent, is_over) =
            (RefCell::new(Vec::<(String, Option<Reply>)>::new()), Cell::new(false));
        let lane = async |lane| {
            for index in (0..10_000).take_while(|_| !is_over.get()) {
                let script = ["", "", "sleep=5", "size=20000", "status=500"][below(5) as usize];
                let key = format!("{cut}-{lane}-{index}");
                let reply = servers[below(3) as usize].order(&key).doing(script).try_send().await;
                sent.borrow_mut().push((key, reply.ok()));
            }
        };
        let outage = async {
            pause(20 + below(400)).await;
            volume.cut_power();
            is_over.set(true);
        };
        join(outage, join_all((0..24).map(lane))).await;
        drop(servers);
        neighbour.join().unwrap();
        volume.restart().await;

        while below(2) == 0 {
            let (recovering, neighbour) = (start(&Ledger::new()).await, keep_syncing(&volume));
            pause(below(60)).await;
            volume.cut_power();
            drop(recovering);
            neighbour.join().unwrap();
            volume.restart().await;
            in_recovery += 1;
        }

        let (started, after) = (ledger.started(), Ledger::new());
        let checkers = join_all((0..2).map(|_| start(&after))).await;
        let retry = async |(key, first): (String, Option<Reply>)| {
            let retry = checkers[below(2) as usize].order(&key).await;
            (key, first.filter(|first| first.header("x-outcome") == Some("recorded")), retry)
        };
        for (key, first, retry) in
            stream::iter(sent.into_inner()).map(retry).buffered(16).collect::<Vec<_>>().await
        {
            keys += 1;
            answered += usize::from(first.is_some());
            cut_off += usize::from(first.is_none() && started.contains(&key));
            faults
                .extend(fault(&key, first, &retry, &started).map(|fault| format!("{key} {fault}")));
        }
    }
    println!(
        "{cuts} cuts under load and {in_recovery} in recoveries; {keys} keys, {answered} recorded \
         responses, {cut_off} other runs, {} faults",
        faults.len()
    );
    assert!(answered > 0 && cut_off > 0);
    faults
}

fn fault(
    key: &str,
    first: Option<Reply>,
    retry: &Reply,
    started: &HashSet<String>,
) -> Option<&'static str> {
    let is_told = retry.is_replay() || retry.json()["recovery"] == true;
    match first {
        _ if retry.status != 201 => Some("is damaged"),
        Some(first) if !retry.is_replay() || retry.body != first.body => Some("lost its response"),
        _ if started.contains(key) && !is_told => Some("ran again, and was not told"),
        _ => None,
    }
}

/// Commits the file system's own journal at odd moments, until the power is cut.
fn keep_syncing(volume: &Volume) -> thread::JoinHandle<()> {
    let mut file = File::create(volume.path.join("neighbour")).unwrap();
    thread::spawn(move || {
        for _ in 0..5000 {
            if file.write_all(b"x").and_then(|()| file.sync_all()).is_err() {
                break;
            }
            thread::sleep(std::time::Duration::from_millis(3));
        }
    })
}

#[actix_web::test]
#[ignore = "needs root"]
async fn running_out_of_descriptors_drops_no_sync() {
    for scheme in ["", "unsynced://"] {
        let volume = Volume::ext4();
        let place = format!("{scheme}{}/store", volume.path.display());
        let server = Process::start(test_server().env("STORE", &place)).await;
        let order = |server: &Process| {
            join_all(
                (0..100)
                    .map(|key| server.order(&key.to_string()).into_future())
                    .collect::<Vec<_>>(),
            )
        };
        let first = order(&server).await;
        let usual = getrlimit(Resource::Nofile);
        prlimit(Some(server.pid()), Resource::Nofile, Rlimit { current: Some(0), ..usual })
            .unwrap();
        pause(600).await;
        prlimit(Some(server.pid()), Resource::Nofile, usual).unwrap();
        pause(2000).await;
        volume.cut_power();
        drop(server);
        volume.restart().await;

        let server = Process::start(test_server().env("STORE", &place)).await;
        order(&server)
            .await
            .into_iter()
            .zip(&first)
            .for_each(|(retry, first)| drop(retry.replays(first)));
    }
}

#[actix_web::test]
#[ignore = "needs root"]
async fn another_kind_of_volume_works_without_a_journal() {
    let volume = Volume::ramfs();
    let backend = crate::support::Backend::at(
        format!("{}/store", volume.path.display()),
        std::sync::Arc::new(()),
    )
    .await;
    super::Storm::run(&backend, "/orders", &[]).await;
    #[cfg(feature = "testing")]
    actix_web_idempotency::store::conformance::run(backend.store).await;
    assert_eq!(fs::read_dir(volume.path.join("store/journals")).unwrap().count(), 0);
}
