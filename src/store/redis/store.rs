use std::{sync::OnceLock, time::Duration};

use redis::{ConnectionInfo, IntoConnectionInfo};

use super::{
    check,
    server::Redis,
    topology::{Kind, Topology},
};
use crate::store::{
    contract::{Store, forward_store},
    error::Error,
    lease::LeaseStore,
};

const DEFAULT_PREFIX: &str = "idempotency:";

/// Keeps records in Redis 7+ or Valkey: on one server, a cluster, or a primary that Sentinel watches.
/// It reconnects by itself.
///
/// A record that the server loses or evicts is a second execution: run it with `appendonly yes`,
/// `appendfsync always` and `maxmemory-policy noeviction`. The start fails on a server that evicts,
/// or that refuses a command which the store needs.
///
/// ```no_run
/// use actix_web_idempotency::{Idempotency, store::RedisStore};
///
/// # async fn start() -> Result<(), Box<dyn std::error::Error>> {
/// let store = RedisStore::connect("redis://127.0.0.1").await?.prefix("shop:");
/// let idempotency = Idempotency::builder().scope(|_| Some("all")).store(store).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RedisStore(LeaseStore<Redis>);

impl RedisStore {
    /// Connects to one endpoint: `redis://[user:password@]host[:port][/db]`, or `rediss://` for TLS.
    /// The server behind it may be sharded.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::connect_to(Kind::Single, [url]).await
    }

    /// Connects to a cluster through any of these nodes. The first URL's credentials serve for all.
    pub async fn connect_cluster(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        Self::connect_to(Kind::Cluster, urls).await
    }

    /// Connects to the primary that these sentinels name for `service`, and follows a failover.
    ///
    /// The first URL's credentials, database and TLS are the primary's. The sentinels have the same
    /// credentials, or none.
    pub async fn connect_sentinel(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        service: impl AsRef<str>,
    ) -> Result<Self, Error> {
        Self::connect_to(Kind::Sentinel { service: service.as_ref().to_owned() }, urls).await
    }

    /// Sets the text in front of every key. The default is `idempotency:`.
    ///
    /// Apps that share a server each need their own.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        let server = Redis {
            prefix: prefix.into().into(),
            objection: OnceLock::new(),
            ..self.0.server().clone()
        };
        Self(self.0.with_server(server))
    }

    /// Sets how long a dead process's keys stay busy. The default is 15 s.
    ///
    /// A live process renews its leases. One that is frozen or cut off for longer loses them.
    pub fn lease(self, length: Duration) -> Self {
        Self(self.0.lease(length))
    }

    /// Starts even on a server that evicts. A retry of an evicted key then runs again, and is not told.
    pub fn allow_eviction(self) -> Self {
        let mut server = self.0.server().clone();
        if let Some(policy) = server.eviction_policy.take() {
            log::warn!("{} may evict records (maxmemory-policy {policy}), as allowed", server.name);
        }
        Self(self.0.with_server(server))
    }

    async fn connect_to(
        kind: Kind,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let urls: Vec<_> = urls.into_iter().map(parse).collect::<Result<_, _>>()?;
        let name = format!(
            "Redis at {}",
            Vec::from_iter(urls.iter().map(|url| url.addr().to_string())).join(", ")
        );
        let unreachable = |error| {
            Error::unavailable(format!(
                "{name}: {error}; check its address, its password, and whether it uses TLS"
            ))
        };
        let topology = Topology::discover(kind, urls).await.map_err(unreachable)?;
        let eviction_policy =
            check::eviction_policy(&topology, &name).await.map_err(unreachable)?;
        let objection = match check::try_commands(&topology, DEFAULT_PREFIX, &name).await {
            Some(objection) if !objection.is_about_keys => {
                return Err(Error::unavailable(format!("{name}: {}", objection.text)));
            }
            objection => objection.into(),
        };
        let prefix = DEFAULT_PREFIX.into();
        Ok(Self(LeaseStore::new(Redis { topology, name, prefix, eviction_policy, objection })))
    }
}

/// The error leaves the URL out, since it may hold a password.
fn parse(url: impl AsRef<str>) -> Result<ConnectionInfo, Error> {
    let form = "redis://[user:password@]host[:port][/db], or rediss:// for TLS";
    let info = url.as_ref().into_connection_info();
    info.map_err(|error| Error::unavailable(format!("{error}; expected {form}")))
}

impl Store for RedisStore {
    forward_store!(|this| this.0);
}
