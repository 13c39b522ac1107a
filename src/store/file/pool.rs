//! Threads for file operations. They are the store's own, so that a hung disk blocks neither a
//! worker nor the app's `web::block`.

use std::{io, sync::Arc};

use tokio::{
    runtime::{Builder, Runtime},
    sync::{OwnedSemaphorePermit, Semaphore},
};

const THREADS: usize = 64;

pub(super) struct Pool {
    runtime: Option<Runtime>,
    room: Arc<Semaphore>,
}

impl Pool {
    pub(super) fn new() -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .thread_name("idempotency-io")
            .max_blocking_threads(THREADS)
            .build()?;
        Ok(Self { runtime: Some(runtime), room: Arc::new(Semaphore::new(THREADS)) })
    }

    /// Jobs wait for this, so that they do not pile up behind a hung disk.
    pub(super) async fn room(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.room).acquire_owned().await.ok()
    }

    pub(super) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(runtime) = &self.runtime {
            runtime.spawn_blocking(job);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
