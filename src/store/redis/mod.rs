//! The Redis and Valkey store.

mod commands;
mod link;

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use redis::{Client, ConnectionInfo, InfoDict, IntoConnectionInfo, cluster::ClusterClient};

use self::{commands::Redis, link::Target};
use super::{
    Claim, Error, RecordId, Store, StoreFuture,
    lease::{DEFAULT_LEASE, Leases, twice},
};

/// Keeps records in Redis 7+ or Valkey, on one server or a cluster. It reconnects by itself.
///
/// A record that the server loses or evicts is a second execution: run it with `appendonly yes`,
/// `appendfsync always` and `maxmemory-policy noeviction`.
///
/// ```no_run
/// use actix_web_idempotency::{Idempotency, store::RedisStore};
///
/// # async fn start() -> Result<(), Box<dyn std::error::Error>> {
/// let store = RedisStore::connect("redis://127.0.0.1").await?.prefix("shop:");
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    leases: Arc<Leases<Redis>>,
    addresses: String,
}

impl RedisStore {
    /// Connects to one server: `redis://[user:password@]host[:port][/db]`, or `rediss://` for TLS.
    ///
    /// Logs a warning if the server may evict keys.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        let client = Client::open(parse(url)?).map_err(Error::unavailable)?;
        let address = client.get_connection_info().addr().to_string();
        Self::checked(Target::Single(Arc::new(client)), address).await
    }

    /// Connects to a cluster through any of these nodes.
    pub async fn connect_cluster(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let nodes: Vec<_> = urls.into_iter().map(parse).collect::<Result<_, _>>()?;
        let addresses: Vec<_> = nodes.iter().map(|node| node.addr().to_string()).collect();
        let client = ClusterClient::new(nodes).map_err(Error::unavailable)?;
        Self::checked(Target::Cluster(Arc::new(client)), addresses.join(", ")).await
    }

    /// Sets the text in front of every key. The default is `idempotency:`.
    ///
    /// Apps that share a server each need their own.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        let server = Redis::new(self.leases.server.link.target.clone(), prefix.into().into());
        self.leases = Leases::new(Arc::new(server), self.leases.length);
        self
    }

    /// Sets how long a dead process's keys stay busy. The default is 15 s.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(mut self, length: Duration) -> Self {
        self.leases = Leases::new(Arc::clone(&self.leases.server), length);
        self
    }

    async fn checked(target: Target, addresses: String) -> Result<Self, Error> {
        let is_cluster = matches!(target, Target::Cluster(_));
        let server = Redis::new(target, "idempotency:".into());
        let inspect = |mut redis| async move {
            let info = redis::cmd("INFO");
            let nodes = if is_cluster {
                let by_node = info.query_async::<HashMap<String, InfoDict>>(&mut redis).await;
                by_node.map(|nodes| nodes.into_values().collect())
            } else {
                info.query_async(&mut redis).await.map(|node| vec![node])
            };
            match nodes {
                // An ACL may forbid `INFO`, which the store can do without.
                Err(error) if error.code() == Some("NOPERM") => Ok(Vec::new()),
                nodes => nodes,
            }
        };
        let unusable = |cause| Error::unavailable(format!("Redis at {addresses}: {cause}"));
        for node in server.link.call(inspect).await.map_err(|error| {
            unusable(format!("{error}; check its address, its password, and whether it uses TLS"))
        })? {
            check(&node, &addresses, is_cluster).map_err(unusable)?;
        }
        let leases = Leases::new(Arc::new(server), DEFAULT_LEASE);
        Ok(Self { leases, addresses })
    }
}

/// The error leaves the URL out, since it may hold a password.
fn parse(url: impl AsRef<str>) -> Result<ConnectionInfo, Error> {
    let form = "redis://[user:password@]host[:port][/db], or rediss:// for TLS";
    let info = url.as_ref().into_connection_info();
    info.map_err(|error| Error::unavailable(format!("{error}; expected {form}")))
}

fn check(node: &InfoDict, addresses: &str, is_cluster: bool) -> Result<(), String> {
    let field = |name| node.get::<String>(name).unwrap_or_default();
    let version = field("redis_version");
    let major = version.split('.').next().and_then(|n| n.parse::<u32>().ok());
    if major.is_some_and(|major| major < 7) {
        return Err(format!("version {version} is older than 7"));
    }
    if field("cluster_enabled") == "1" && !is_cluster {
        return Err("it is a cluster node; use `connect_cluster`".to_owned());
    }
    let policy = field("maxmemory_policy");
    if !matches!(&*policy, "noeviction" | "") {
        log::warn!(
            "Redis at {addresses} may evict records (maxmemory-policy {policy}), and a retry of an \
             evicted key runs again; set maxmemory-policy noeviction"
        );
    }
    Ok(())
}

impl Store for RedisStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(self.leases.claim(id, trace, ttl))
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(twice(move || self.leases.server.remove(id)))
    }

    fn describe(&self) -> String {
        let prefix = &self.leases.server.prefix;
        format!("the Redis store at {}, prefix {prefix:?}", self.addresses)
    }

    fn open(&self) -> Result<(), Error> {
        self.leases.open()
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.addresses).finish()
    }
}
