//! Stops admitting operations, and waits for those that are running.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::future::{pending, select};
use tokio::time::sleep;

/// Leaves five of the 30 s that Kubernetes and ECS grant by default.
const DRAIN_TIME: Duration = Duration::from_secs(25);

/// In the whole process.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Counts until it is dropped.
pub(crate) struct Running(());

impl Running {
    pub(crate) fn new() -> Self {
        RUNNING.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Gate {
    is_closed: Arc<AtomicBool>,
}

impl Gate {
    pub(crate) fn enter(&self) -> Option<Running> {
        // Counted first, so that a drain either sees this operation or is seen by it.
        Some(Running::new()).filter(|_| !self.is_closed.load(SeqCst))
    }

    pub(crate) async fn drain(&self) {
        self.is_closed.store(true, SeqCst);
        let started = Instant::now();
        while let count @ 1.. = RUNNING.load(SeqCst) {
            if started.elapsed() > DRAIN_TIME {
                return log::warn!(
                    "stopping with {count} operations still running after {DRAIN_TIME:?}"
                );
            }
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Ends at SIGTERM or SIGINT.
pub(crate) async fn signal() {
    let interrupt = listen(tokio::signal::ctrl_c());
    #[cfg(unix)]
    let terminate = listen(async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate())?.recv().await;
        Ok(())
    });
    #[cfg(not(unix))]
    let terminate = pending::<()>();
    select(pin!(interrupt), pin!(terminate)).await;
}

async fn listen(signal: impl Future<Output = std::io::Result<()>>) {
    if let Err(error) = signal.await {
        log::error!("cannot listen for a shutdown signal: {error}");
        pending().await
    }
}
