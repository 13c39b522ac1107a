//! Counts the work that a shutdown must wait for.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use tokio::time::sleep;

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

pub(crate) async fn drain() {
    while RUNNING.load(SeqCst) > 0 {
        sleep(Duration::from_millis(10)).await;
    }
}
