//! A queue of commands of one kind, with the connections that work it off in batches.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use sqlx::{Connection, Database, Pool, pool::PoolConnection};
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};

use crate::store::{
    batch::{self, Queued},
    error::Error,
    lease::server::ROUND_TRIP_LIMIT,
};

/// Handing a connection back costs a round trip, so a busy lane keeps it.
const KEEP_CONNECTION: Duration = Duration::from_secs(1);
const GIVE_UP_CONNECTION: Duration = Duration::from_secs(30);

/// The store's own connections.
pub(super) struct Connections<D: Database> {
    pub(super) own: Pool<D>,
    /// Its credentials may be rotated.
    pub(super) app: Pool<D>,
}

pub(super) struct Lane<C, R>(mpsc::UnboundedSender<Queued<C, R>>);

pub(super) struct Plan<C, F> {
    pub(super) workers: usize,
    pub(super) longest_batch: usize,
    /// On top of a round trip.
    pub(super) time_for: fn(&C) -> Duration,
    /// Returns a reply for each command.
    pub(super) send: F,
}

impl<C: Send + Sync + 'static, R: Send + 'static> Lane<C, R> {
    /// The future does the work, until the lane is dropped.
    pub(super) fn new<D: Database, F>(
        connections: Arc<Connections<D>>,
        plan: Plan<C, F>,
    ) -> (Self, BoxFuture<'static, ()>)
    where
        F: for<'a> Fn(&'a mut D::Connection, Vec<C>) -> BoxFuture<'a, sqlx::Result<Vec<R>>>
            + Send
            + Sync
            + 'static,
    {
        let (sender, queue) = mpsc::unbounded_channel();
        let work = async move {
            let queue = Mutex::new(queue);
            join_all((0..plan.workers).map(|_| work(&connections, &plan, &queue))).await;
        };
        (Self(sender), Box::pin(work))
    }

    pub(super) async fn run(&self, command: C) -> Result<R, Error> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // If the lane has ended, the sender is dropped with the command.
        let _ = self.0.send((command, sender));
        receiver.await.map_err(Error::unavailable)?
    }
}

async fn work<D: Database, C, R, F>(
    connections: &Connections<D>,
    plan: &Plan<C, F>,
    queue: &Mutex<mpsc::UnboundedReceiver<Queued<C, R>>>,
) where
    F: for<'a> Fn(&'a mut D::Connection, Vec<C>) -> BoxFuture<'a, sqlx::Result<Vec<R>>>,
{
    let mut kept: Option<PoolConnection<D>> = None;
    loop {
        let mut batch = Vec::new();
        let next = async { queue.lock().await.recv_many(&mut batch, plan.longest_batch).await };
        match timeout(if kept.is_some() { KEEP_CONNECTION } else { Duration::MAX }, next).await {
            Ok(0) => return,
            Ok(_) => {}
            Err(_) => kept = None,
        }
        if batch.iter().all(|(_, caller)| caller.is_closed()) {
            continue;
        }
        let connection = match kept.take() {
            Some(connection) => Ok(connection),
            None => {
                connections.own.set_connect_options((*connections.app.connect_options()).clone());
                connections.own.acquire().await
            }
        };
        let (commands, callers) = batch::still_wanted(batch);
        let mut connection = match connection {
            Ok(connection) if commands.is_empty() => {
                kept = Some(connection);
                continue;
            }
            Ok(connection) => connection,
            Err(error) => {
                callers.answer(Err(Error::unavailable(error)));
                continue;
            }
        };
        let limit = ROUND_TRIP_LIMIT + commands.iter().map(plan.time_for).sum::<Duration>();
        callers.answer(match timeout(limit, (plan.send)(&mut connection, commands)).await {
            Ok(Ok(replies)) => {
                kept = Some(connection);
                Ok(replies)
            }
            Ok(Err(error)) => {
                // It may be inside a transaction.
                connection.close_on_drop();
                Err(Error::unavailable(error))
            }
            Err(_) => {
                tokio::spawn(wait_out(connection));
                Err(Error::TimedOut)
            }
        });
    }
}

/// Closing would not end a session that waits for a lock, so it keeps its place in the pool until
/// it is more likely that the server is gone.
async fn wait_out<D: Database>(mut connection: PoolConnection<D>) {
    let _ = timeout(GIVE_UP_CONNECTION, connection.ping()).await;
    drop(connection.detach());
}
