// Which helpers are used depends on the features.
#![allow(dead_code, unused_imports)]

mod api;
mod backend;
pub(crate) mod logs;
mod process;
mod proxy;
mod server;
#[cfg(any(feature = "redis", feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub(crate) mod services;
#[path = "../../server/shop.rs"]
pub(crate) mod shop;
mod spy;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub(crate) use self::{
    api::{Api, Call, Reply, form, reset},
    backend::{Backend, Setup},
    process::{Process, copy_of_test_server, example, test_server, unprivileged},
    proxy::{Fault, Proxy},
    server::Server,
    shop::Spelling,
    spy::{OldStore, Spy},
};

/// Makes each case a test for each store. A case takes a `Backend`.
macro_rules! on_stores {
    ([$($store:ident),*] $cases:tt) => { $(on_stores!(@gate $store $cases);)* };
    (@gate redis $cases:tt) => { #[cfg(feature = "redis")] on_stores!(@module redis $cases); };
    (@gate postgres $cases:tt) => { #[cfg(feature = "postgres")] on_stores!(@module postgres $cases); };
    (@gate sqlite $cases:tt) => { #[cfg(feature = "sqlite")] on_stores!(@module sqlite $cases); };
    (@gate mariadb $cases:tt) => { #[cfg(feature = "mysql")] on_stores!(@module mariadb $cases); };
    (@gate mysql $cases:tt) => { #[cfg(feature = "mysql")] on_stores!(@module mysql $cases); };
    (@gate $store:ident $cases:tt) => { on_stores!(@module $store $cases); };
    (@module $store:ident [$($case:ident),* $(,)?]) => {
        mod $store {
            $(#[actix_web::test]
            async fn $case() {
                super::$case(crate::support::Backend::$store().await).await;
            })*
        }
    };
}

/// Makes each case a test for each store and each spelling of the marker. A case takes a `Setup`.
macro_rules! everywhere {
    ($($case:ident),* $(,)?) => {
        everywhere!(@spelling app_data Data [$($case),*]);
        everywhere!(@spelling wrap Wrap [$($case),*]);
    };
    (@spelling $module:ident $spelling:ident [$($case:ident),*]) => {
        mod $module {
            use crate::support::{Backend, Setup, Spelling};
            $(async fn $case(backend: Backend) {
                super::$case(Setup { backend, spelling: Spelling::$spelling }).await;
            })*
            on_stores!([file, memory, redis, postgres, sqlite, mariadb] [$($case),*]);
        }
    };
}

pub(crate) async fn pause(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

/// Waits for a condition, for up to a minute.
pub(crate) async fn until(what: &str, mut is_true: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !is_true().await {
        assert!(started.elapsed().as_secs() < 60, "timed out waiting until {what}");
        pause(10).await;
    }
}

/// Every file and folder below `dir`, parents first.
pub(crate) fn tree(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| [vec![path.clone()], tree(&path)].concat()).collect()
}

/// The files of a file store that belong to some key.
pub(crate) fn stored_files(dir: &Path) -> Vec<PathBuf> {
    stored(dir).into_iter().filter(|path| path.is_file()).collect()
}

/// The same, with their folders.
pub(crate) fn stored(dir: &Path) -> Vec<PathBuf> {
    ["locks", "index-v5", "content-v2"].iter().flat_map(|folder| tree(&dir.join(folder))).collect()
}

pub(crate) fn run(command: &mut std::process::Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
