//! Connections to one server or a cluster.

use std::sync::Arc;

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, RedisError, RedisResult,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
};
use thread_local::ThreadLocal;
use tokio::{sync::OnceCell, time::timeout};

use crate::store::{Error, lease::ROUND_TRIP_LIMIT};

#[derive(Clone)]
pub(super) enum Target {
    Single(Arc<Client>),
    Cluster(Arc<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// One connection for each thread, which pipelines that thread's commands. A blocked worker thus
/// delays nobody else's, and no command changes threads.
pub(super) struct Link {
    pub(super) target: Target,
    connections: ThreadLocal<Mutex<Arc<OnceCell<Connection>>>>,
}

impl Link {
    pub(super) fn new(target: Target) -> Self {
        let connections = ThreadLocal::new();
        Self { target, connections }
    }

    /// Any failure discards the connection: it may be dead, or lead to a demoted primary.
    pub(super) async fn call<T, F: Future<Output = RedisResult<T>>>(
        &self,
        command: impl FnOnce(Connection) -> F,
    ) -> Result<T, Error> {
        let slot = self.connections.get_or_default();
        let cell = Arc::clone(&slot.lock());
        let attempt = async {
            let connection = cell.get_or_try_init(|| Box::pin(self.connect())).await?;
            command(connection.clone()).await
        };
        let error = match timeout(ROUND_TRIP_LIMIT, attempt).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(error)) => store_error(error),
            Err(_) => Error::TimedOut,
        };
        let mut current = slot.lock();
        if Arc::ptr_eq(&current, &cell) && !matches!(error, Error::Full | Error::Damaged) {
            *current = Arc::default();
        }
        Err(error)
    }

    async fn connect(&self) -> RedisResult<Connection> {
        Ok(match &self.target {
            Target::Single(client) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(None)
                    .set_response_timeout(None);
                let connection = client.get_multiplexed_async_connection_with_config(&config);
                Connection::Single(connection.await?)
            }
            Target::Cluster(client) => Connection::Cluster(client.get_async_connection().await?),
        })
    }
}

pub(super) fn store_error(error: RedisError) -> Error {
    match error.code() {
        Some("OOM") => Error::Full,
        Some("WRONGTYPE") => Error::Damaged,
        _ => Error::unavailable(error),
    }
}

impl Connection {
    fn inner(&mut self) -> &mut (dyn ConnectionLike + Send) {
        match self {
            Self::Single(connection) => connection,
            Self::Cluster(connection) => connection,
        }
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(
        &'a mut self,
        command: &'a redis::Cmd,
    ) -> redis::RedisFuture<'a, redis::Value> {
        self.inner().req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a redis::Pipeline,
        offset: usize,
        count: usize,
    ) -> redis::RedisFuture<'a, Vec<redis::Value>> {
        self.inner().req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Single(connection) => connection.get_db(),
            Self::Cluster(connection) => connection.get_db(),
        }
    }
}
