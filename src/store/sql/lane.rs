//! A queue of commands of one kind, with the connections that work it off in batches.

use std::{sync::Arc, time::Duration};

use sqlx::{Connection, Database, Pool, pool::PoolConnection};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{driver::Driver, statements::Statements};
use crate::store::{
    batch::{self, ReplyTo},
    error::Error,
    transfer::time_for,
};

/// Handing a connection back costs a round trip, so a busy lane keeps it.
const KEEP_CONNECTION: Duration = Duration::from_secs(1);
/// Until the timer's next tick, which is at most a millisecond away.
const GATHERING: Duration = Duration::from_micros(1);
/// After this many batches, statements are prepared again. A plan that was made for a small table
/// reads all of it, however it has grown.
const PLAN_LIFE: u32 = 256;
const GIVE_UP_CONNECTION: Duration = Duration::from_secs(30);

/// A kind of command.
pub(super) trait Command: Sized + Send + Sync + 'static {
    type Reply: Send;
    const LONGEST_BATCH: usize = 128;

    /// Returns a reply for each command.
    fn send<D: Driver>(
        connection: &mut D::Connection,
        statements: &Statements,
        batch: Vec<Self>,
        follows_failure: bool,
    ) -> impl Future<Output = sqlx::Result<Vec<Self::Reply>>> + Send;

    /// That of the record that it moves.
    fn size(&self) -> usize {
        0
    }
}

/// The store's own connections.
pub(super) struct Connections<D: Driver> {
    pub(super) own: Pool<D>,
    /// Its credentials may be rotated.
    pub(super) app: Pool<D>,
    pub(super) statements: Arc<Statements>,
}

#[derive(Clone, Copy)]
pub(super) struct Manner {
    pub(super) workers: usize,
    /// Whether commands that came while the last batch ran wait for more. That never happens on a quiet
    /// server, and saves a busy one most of its commits.
    pub(super) gathers: bool,
}

type Queued<C> = (C, ReplyTo<<C as Command>::Reply>);
type Queue<C> = Mutex<mpsc::UnboundedReceiver<Queued<C>>>;

pub(super) struct Lane<C: Command>(mpsc::UnboundedSender<Queued<C>>);

impl<C: Command> Lane<C> {
    /// Its workers end when it is dropped.
    pub(super) fn start<D: Driver>(
        connections: &Arc<Connections<D>>,
        manner: Manner,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..manner.workers {
            tasks.spawn(work::<D, C>(Arc::clone(connections), Arc::clone(&queue), manner.gathers));
        }
        Self(sender)
    }

    pub(super) async fn run(&self, command: C) -> Result<C::Reply, Error> {
        let (sender, receiver) = oneshot::channel();
        // If the lane has ended, the sender is dropped with the command.
        let _ = self.0.send((command, sender));
        receiver.await.map_err(Error::unavailable)?
    }
}

async fn work<D: Driver, C: Command>(
    connections: Arc<Connections<D>>,
    queue: Arc<Queue<C>>,
    gathers: bool,
) {
    let (mut kept, mut plan_age, mut has_failed) = (None::<PoolConnection<D>>, 0, false);
    let statements = &*connections.statements;
    loop {
        let (mut batch, is_kept) = (Vec::new(), kept.is_some());
        let next = async {
            let mut queue = queue.lock().await;
            if gathers && is_kept && (1..C::LONGEST_BATCH / 8).contains(&queue.len()) {
                sleep(GATHERING).await;
            }
            queue.recv_many(&mut batch, C::LONGEST_BATCH).await
        };
        match timeout(if is_kept { KEEP_CONNECTION } else { Duration::MAX }, next).await {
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
        let (commands, callers) = batch.into_iter().unzip();
        let (commands, callers) = batch::still_wanted(commands, callers);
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
        let limit = statements.dialect.time_limit + time_for(commands.iter().map(C::size).sum());
        plan_age = (plan_age + 1) % PLAN_LIFE;
        let send = async {
            if plan_age == 0 {
                D::forget_plans(&mut connection).await?;
            }
            C::send::<D>(&mut connection, statements, commands, has_failed).await
        };
        callers.answer(match timeout(limit, send).await {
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
        has_failed = kept.is_none();
    }
}

/// Closing would not end a session that waits for a lock, so it keeps its place in the pool until
/// it is more likely that the server is gone.
async fn wait_out<D: Database>(mut connection: PoolConnection<D>) {
    let _ = timeout(GIVE_UP_CONNECTION, connection.ping()).await;
    drop(connection.detach());
}
