//! Many large responses at once.

use futures_util::future::join_all;

use crate::support::Backend;

const SIZE: usize = 3_900_000;

#[actix_web::test]
#[ignore = "seals 2 GB, which takes minutes without optimisation"]
async fn they_take_at_most_twice_their_size() {
    take_at_most_twice_their_size(Backend::memory().await).await;
    take_at_most_twice_their_size(Backend::file().await).await;
    #[cfg(feature = "redis")]
    take_at_most_twice_their_size(Backend::redis().await).await;
    #[cfg(feature = "postgres")]
    take_at_most_twice_their_size(Backend::postgres().await).await;
}

async fn take_at_most_twice_their_size(backend: Backend) {
    const COUNT: usize = 150;
    let server = backend.process(&[("LEASE_MS", "15000")]).await;
    let order = async |key: usize| {
        let reply = server.order(&key.to_string()).doing(&format!("hold size={SIZE}")).await;
        assert_eq!((reply.header("x-outcome"), reply.body.len()), (Some("recorded"), SIZE));
    };
    let release = async {
        server.until_runs(COUNT as u64).await;
        server.open_gate().await;
    };
    tokio::join!(join_all((0..COUNT).map(order)), release);
    println!("peak: {} MB", server.peak_memory() / 1_000_000);
    // The memory store's records are in the process too, beside the copy in actix's write buffers.
    let stored = if backend.place.starts_with("memory") { COUNT * SIZE } else { 0 };
    assert!(server.peak_memory() <= 2 * COUNT * SIZE + stored, "{}", server.peak_memory());
}

#[cfg(any(feature = "redis", feature = "postgres"))]
mod on_a_narrow_link {
    use std::{
        cell::Cell,
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::SeqCst},
        },
    };

    use super::*;
    use crate::support::{Proxy, pause, services::Service};

    on_stores!([redis, postgres][are_sent_once_and_harm_no_other_key]);

    async fn are_sent_once_and_harm_no_other_key(backend: Backend) {
        let (address, sent) = (Service::of(&backend).address, Arc::new(AtomicUsize::new(0)));
        let proxy = Proxy::narrow(address, 12e6, Arc::clone(&sent)).await;
        let place = backend.place.replace(&address.to_string(), &proxy.address.to_string());
        let narrow = Backend { place, ..backend };
        let (server, is_over) = (narrow.process(&[("LEASE_MS", "15000")]).await, Cell::new(false));
        let large = async {
            let order = |key: usize| {
                server.order(&key.to_string()).doing(&format!("size={SIZE}")).into_future()
            };
            let first = join_all((0..30).map(order)).await;
            assert!(first.iter().all(|reply| reply.header("x-outcome") == Some("recorded")));
            join_all((0..20).map(order))
                .await
                .into_iter()
                .zip(&first)
                .for_each(|(retry, first)| drop(retry.replays(first)));
            is_over.set(true);
        };
        let small = async {
            for key in (0..5000).take_while(|_| !is_over.get()) {
                assert_eq!(
                    server.order(&format!("small-{key}")).await.header("x-outcome"),
                    Some("recorded")
                );
                pause(50).await;
            }
        };
        tokio::join!(large, small);
        assert!(sent.load(SeqCst) < 31 * SIZE, "{sent:?}");
    }
}
