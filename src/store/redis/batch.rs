//! Sends the commands of a worker's concurrent requests together. A script call, or a trip through
//! the driver, costs more than one key's work.

use std::{
    mem,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use redis::{RedisResult, Value};
use thread_local::ThreadLocal;
use tokio::sync::oneshot;

use super::link::{Connection, Link, Target, store_error};
use crate::store::Error;

const MAX_LENGTH: usize = 64;

pub(super) trait Command: Send + Sync + Sized + 'static {
    /// Whether it would hold others up.
    fn is_large(&self) -> bool;

    /// Returns a reply for each command.
    fn send(
        all: &[Self],
        redis: Connection,
    ) -> impl Future<Output = RedisResult<Vec<Value>>> + Send;
}

type Reply = Result<Value, Error>;
/// Empty once it has been sent.
type Batch<C> = Mutex<Vec<(C, oneshot::Sender<Reply>)>>;

/// Each thread's open batch. The task that will send it owns it.
pub(super) struct Batches<C: Command> {
    link: Arc<Link>,
    open: ThreadLocal<Mutex<Weak<Batch<C>>>>,
}

impl<C: Command> Batches<C> {
    pub(super) fn new(link: &Arc<Link>) -> Self {
        Self { link: Arc::clone(link), open: ThreadLocal::new() }
    }

    pub(super) fn run(&self, command: C) -> impl Future<Output = Reply> + use<C> {
        // A batch's keys would have to share a cluster slot.
        let is_alone = matches!(self.link.target, Target::Cluster(_)) || command.is_large();
        let (sender, receiver) = oneshot::channel();
        let mut open = self.open.get_or_default().lock();
        if let Some(batch) = open.upgrade().filter(|_| !is_alone)
            && let mut batch = batch.lock()
            && (1..MAX_LENGTH).contains(&batch.len())
        {
            batch.push((command, sender));
        } else {
            let batch = Arc::new(Mutex::new(vec![(command, sender)]));
            if !is_alone {
                *open = Arc::downgrade(&batch);
            }
            // It runs after the tasks that are ready now, which may join the batch.
            tokio::spawn(send(Arc::clone(&self.link), batch));
        }
        async { receiver.await.map_err(Error::unavailable)? }
    }
}

async fn send<C: Command>(link: Arc<Link>, batch: Arc<Batch<C>>) {
    let (commands, senders): (Vec<_>, Vec<_>) = mem::take(&mut *batch.lock()).into_iter().unzip();
    let send = |redis| async {
        let replies = C::send(&commands, redis).await?;
        // An error about the server rather than one key, such as READONLY, fails the connection.
        match replies.first() {
            Some(Value::ServerError(error)) if error.code() != "WRONGTYPE" => {
                Err(error.clone().into())
            }
            _ => Ok(replies),
        }
    };
    match link.call(send).await {
        Ok(replies) => senders.into_iter().zip(replies).for_each(|(sender, reply)| {
            let _ = sender.send(reply.extract_error().map_err(store_error));
        }),
        Err(error) => senders.into_iter().for_each(|sender| {
            let _ = sender.send(Err(Error::unavailable(error.to_string())));
        }),
    }
}
