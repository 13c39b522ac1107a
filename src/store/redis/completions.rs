//! Stores the records of a worker's concurrent requests in one script call, since the call itself
//! is most of a script's cost.

use std::{
    mem,
    sync::{Arc, LazyLock, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use redis::Script;
use thread_local::ThreadLocal;
use tokio::sync::oneshot;

use super::link::{Link, Target};
use crate::store::Error;

static COMPLETE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("complete.lua")));

const MAX_BATCH: usize = 64;
const MAX_BATCHED_SIZE: usize = 16 << 10;

pub(super) struct Completion {
    pub(super) key: Vec<u8>,
    pub(super) owner: [u8; 16],
    pub(super) record: Bytes,
    pub(super) ttl_ms: u64,
}

/// Empty once it has been sent.
type Batch = Mutex<Vec<(Completion, oneshot::Sender<Result<bool, Error>>)>>;

/// Each thread's open batch. The task that will send it owns it.
#[derive(Default)]
pub(super) struct Completions(ThreadLocal<Mutex<Weak<Batch>>>);

impl Completions {
    /// Says whether the record is stored.
    pub(super) async fn run(
        &self,
        link: &Arc<Link>,
        completion: Completion,
    ) -> Result<bool, Error> {
        // A script's keys must share a cluster slot.
        if matches!(link.target, Target::Cluster(_)) || completion.record.len() > MAX_BATCHED_SIZE {
            return Ok(Box::pin(send(link, &[completion])).await? == b"1");
        }
        let (sender, receiver) = oneshot::channel();
        self.add(link, completion, sender);
        receiver.await.map_err(Error::unavailable)?
    }

    fn add(
        &self,
        link: &Arc<Link>,
        completion: Completion,
        sender: oneshot::Sender<Result<bool, Error>>,
    ) {
        let mut open = self.0.get_or_default().lock();
        if let Some(batch) = open.upgrade()
            && let mut batch = batch.lock()
            && (1..MAX_BATCH).contains(&batch.len())
        {
            return batch.push((completion, sender));
        }
        let (link, batch) = (Arc::clone(link), Arc::new(Mutex::new(vec![(completion, sender)])));
        *open = Arc::downgrade(&batch);
        // It runs after the tasks that are ready now, which may join the batch.
        tokio::spawn(async move {
            let (completions, senders): (Vec<_>, Vec<_>) =
                mem::take(&mut *batch.lock()).into_iter().unzip();
            let stored = send(&link, &completions).await;
            for (index, sender) in senders.into_iter().enumerate() {
                let _ = sender.send(match &stored {
                    Ok(digits) => Ok(digits.get(index) == Some(&b'1')),
                    Err(error) => Err(Error::unavailable(error.to_string())),
                });
            }
        });
    }
}

async fn send(link: &Link, completions: &[Completion]) -> Result<Vec<u8>, Error> {
    let mut script = COMPLETE.prepare_invoke();
    for Completion { key, owner, record, ttl_ms } in completions {
        script.key(key).arg((&owner[..], [b"R", &record[..]].concat(), ttl_ms));
    }
    link.call(|mut redis| async move { script.invoke_async(&mut redis).await }).await
}
