//! Connections to one server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::Either;
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, Pipeline, RedisError,
    Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use thread_local::ThreadLocal;
use tokio::{sync::OnceCell, time::timeout};

use super::command::{self, Command, Manner};
use crate::store::{
    batch::{Batch, Batches},
    error::Error,
    lease::server::ROUND_TRIP_LIMIT,
    transfer::{LARGE, time_for},
};

/// One connection for each thread, which pipelines that thread's commands. A blocked worker thus
/// delays nobody else's, and no command changes threads.
type Connections = ThreadLocal<Mutex<Arc<OnceCell<MultiplexedConnection>>>>;

pub(super) struct Node {
    client: Client,
    connections: Connections,
    /// Large records have their own, so that no claim waits behind one.
    for_large: Connections,
    batches: Batches<Command, Value>,
    is_sharded: AtomicBool,
}

impl Node {
    pub(super) fn new(info: ConnectionInfo, is_sharded: bool) -> Result<Arc<Self>, Error> {
        let (client, (connections, for_large)) =
            (Client::open(info).map_err(Error::unavailable)?, Default::default());
        Ok(Arc::new(Self {
            client,
            connections,
            for_large,
            batches: Batches::new(),
            is_sharded: is_sharded.into(),
        }))
    }

    pub(super) fn address(&self) -> &ConnectionAddr {
        self.client.get_connection_info().addr()
    }

    /// `size` is that of the record that it moves. The server's own error is a value.
    #[inline(always)]
    pub(super) fn run(
        self: &Arc<Self>,
        command: Command,
        size: usize,
    ) -> impl Future<Output = Result<Value, Error>> {
        // Not `async`, which would carry the command through every caller's future.
        let alone = self.batches.if_quiet();
        if size > LARGE || alone.is_some() {
            return Either::Left(Box::pin(async move {
                let _alone = alone;
                Ok(self.send(&[command], size).await?.pop().unwrap_or_default())
            }));
        }
        Either::Right(self.batches.run(command, false, |batch| Arc::clone(self).send_batch(batch)))
    }

    /// For a key on its way to this node.
    pub(super) async fn run_asking(&self, command: &Command, size: usize) -> Result<Value, Error> {
        let mut pipeline = Pipeline::new();
        pipeline
            .cmd("ASKING")
            .add_command(command.to_redis(Manner { joins_keys: false, sends_source: true }));
        Ok(self.call(&pipeline, size).await?.pop().unwrap_or_default())
    }

    pub(super) async fn ask(&self, command: &Cmd) -> Result<Value, Error> {
        Ok(self
            .call(Pipeline::new().add_command(command.clone()), 0)
            .await?
            .pop()
            .unwrap_or_default())
    }

    async fn send_batch(self: Arc<Self>, batch: Batch<Command, Value>) {
        batch.gather().await;
        let (commands, callers) = batch.close();
        if !commands.is_empty() {
            callers.answer(self.send(&commands, 0).await);
        }
    }

    /// Sends again what the server could not take in that manner.
    pub(super) async fn send(
        &self,
        commands: &[Command],
        size: usize,
    ) -> Result<Vec<Value>, Error> {
        let mut manner = Manner { joins_keys: !self.is_sharded.load(Relaxed), sends_source: false };
        let mut replies = self.send_as(commands, manner, size).await?;
        // One reason may hide the other.
        for _ in 0..2 {
            let is_refused =
                |index: &usize| matches!(code(&replies[*index]), Some("CROSSSLOT" | "NOSCRIPT"));
            let refused: Vec<_> = (0..replies.len()).filter(is_refused).collect();
            if refused.is_empty() {
                break;
            }
            if replies.iter().any(|reply| code(reply) == Some("CROSSSLOT")) {
                self.is_sharded.store(true, Relaxed);
            }
            manner = Manner { joins_keys: !self.is_sharded.load(Relaxed), sends_source: true };
            let again: Vec<_> =
                refused.iter().filter_map(|index| commands.get(*index).cloned()).collect();
            for (index, reply) in
                refused.into_iter().zip(Box::pin(self.send_as(&again, manner, size)).await?)
            {
                replies[index] = reply;
            }
        }
        Ok(replies)
    }

    pub(super) async fn send_as(
        &self,
        commands: &[Command],
        manner: Manner,
        size: usize,
    ) -> Result<Vec<Value>, Error> {
        let values = self.call(&command::pipeline(commands, manner), size).await?;
        Ok(command::replies(commands, manner, values))
    }

    /// A failure discards the connection: it may be dead, or lead to a demoted primary.
    async fn call(&self, pipeline: &Pipeline, size: usize) -> Result<Vec<Value>, Error> {
        let slot = if size > LARGE { &self.for_large } else { &self.connections }.get_or_default();
        let cell = Arc::clone(&slot.lock());
        let attempt = async {
            let mut connection = cell.get_or_try_init(|| Box::pin(self.connect())).await?.clone();
            connection.req_packed_commands(pipeline, 0, pipeline.len()).await
        };
        let result = match timeout(ROUND_TRIP_LIMIT + time_for(size), attempt).await {
            Ok(result) => result.map_err(Error::unavailable),
            Err(_) => Err(Error::TimedOut),
        };
        let is_demoted =
            |value: &Value| matches!(code(value), Some("READONLY" | "MASTERDOWN" | "NOAUTH"));
        if result.as_ref().map_or(true, |values| values.iter().any(is_demoted))
            && let mut current = slot.lock()
            && Arc::ptr_eq(&current, &cell)
        {
            *current = Arc::default();
        }
        result
    }

    async fn connect(&self) -> Result<MultiplexedConnection, RedisError> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None::<Duration>)
            .set_response_timeout(None);
        self.client.get_multiplexed_async_connection_with_config(&config).await
    }
}

/// The first word of the server's error.
pub(super) fn code(reply: &Value) -> Option<&str> {
    match reply {
        // Some proxies put `ERR` in front.
        Value::ServerError(error)
            if error.details().is_some_and(|text| text.starts_with("CROSSSLOT")) =>
        {
            Some("CROSSSLOT")
        }
        Value::ServerError(error) => Some(error.code()),
        _ => None,
    }
}

#[inline]
pub(super) fn unless_error(reply: Value) -> Result<Value, Error> {
    match reply {
        Value::ServerError(error) => Err(match error.code() {
            "OOM" => Error::Full,
            "WRONGTYPE" => Error::Damaged,
            _ => Error::unavailable(RedisError::from(error)),
        }),
        value => Ok(value),
    }
}
