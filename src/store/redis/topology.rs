//! Which server has a key: the only one, a cluster's shard, or the primary that Sentinel names.
//!
//! The driver's cluster client holds back every command while it waits for a frozen node, so keys
//! are routed here.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{Either, select_ok},
};
use parking_lot::{Mutex, RwLock};
use redis::{ConnectionAddr, ConnectionInfo, FromRedisValue, ToRedisArgs, Value};
use tokio::time::timeout;

use super::{
    command::{Command, Key},
    node::{Node, code, unless_error},
};
use crate::store::{error::Error, lease::server::ROUND_TRIP_LIMIT};

const SLOTS: u16 = 16384;
/// The least time between two looks after a failure, and the most that one may take.
const LOOK_GAP: Duration = Duration::from_millis(200);
/// A primary that Sentinel has replaced takes writes until it is told, so Sentinel is asked this often.
const SENTINEL_GAP: Duration = Duration::from_millis(250);

/// After this long without word of an epoch, the sentinels may have been set up afresh.
const EPOCH_LIFE: Duration = Duration::from_secs(30);

pub(super) enum Kind {
    Single,
    Cluster,
    Sentinel { service: String },
}

pub(super) struct Topology {
    pub(super) kind: Kind,
    /// The credentials, the database and TLS for the nodes that are discovered.
    template: ConnectionInfo,
    /// Those that the app named. They are asked where the keys are.
    seeds: Vec<Arc<Node>>,
    /// Each with the last slot of its range, in order.
    shards: RwLock<Vec<(u16, Arc<Node>)>>,
    last_look: Mutex<Instant>,
    /// Sentinel's number for the failover that `shards` shows, and when it was last heard.
    epoch: Mutex<(u64, Instant)>,
}

impl Topology {
    pub(super) async fn discover(
        kind: Kind,
        urls: Vec<ConnectionInfo>,
    ) -> Result<Arc<Self>, Error> {
        let template =
            urls.first().ok_or_else(|| Error::unavailable("no address was given"))?.clone();
        let mut seeds = Vec::new();
        for url in urls {
            if let Kind::Sentinel { .. } = kind {
                // A sentinel has no databases, and may have the primary's password or none.
                let with_password = url.redis_settings().clone().set_db(0);
                if with_password.password().is_some() {
                    seeds.push(Node::new(
                        url.clone().set_redis_settings(Default::default()),
                        false,
                    )?);
                }
                seeds.push(Node::new(url.set_redis_settings(with_password), false)?);
            } else {
                seeds.push(Node::new(url, false)?);
            }
        }
        let topology = Self {
            kind,
            template,
            seeds,
            shards: RwLock::default(),
            last_look: Mutex::new(Instant::now()),
            epoch: Mutex::new((0, Instant::now())),
        };
        let topology = Arc::new(topology);
        topology.look(ROUND_TRIP_LIMIT).await?;
        Ok(topology)
    }

    pub(super) fn primaries(&self) -> Vec<Arc<Node>> {
        let mut nodes: Vec<_> =
            self.shards.read().iter().map(|(_, node)| Arc::clone(node)).collect();
        nodes.sort_by_key(Arc::as_ptr);
        nodes.dedup_by(|a, b| Arc::ptr_eq(a, b));
        nodes
    }

    /// `size` is that of the record that the command moves.
    #[inline(always)]
    pub(super) fn run(
        self: &Arc<Self>,
        command: Command,
        size: usize,
    ) -> impl Future<Output = Result<Value, Error>> {
        match self.kind {
            Kind::Single => {
                Either::Left(self.seeds[0].run(command, size).map(|reply| unless_error(reply?)))
            }
            _ => Either::Right(Box::pin(self.route(command, size))),
        }
    }

    async fn route(self: &Arc<Self>, command: Command, size: usize) -> Result<Value, Error> {
        if let Kind::Sentinel { .. } = self.kind {
            self.look_again_after(SENTINEL_GAP).await;
        }
        let node = self.node_for(&command.key)?;
        let mut reply = node.run(command.clone(), size).await;
        if reply
            .as_ref()
            .map_or(true, |reply| matches!(code(reply), Some("MOVED" | "READONLY" | "CLUSTERDOWN")))
        {
            self.look_again_after(LOOK_GAP).await;
        }
        if let (Kind::Cluster, Ok(Value::ServerError(error))) = (&self.kind, &reply)
            && matches!(error.code(), "MOVED" | "ASK")
            && let Some((host, port)) =
                error.details().and_then(|text| text.rsplit(' ').next()?.rsplit_once(':'))
        {
            let target = self.node_at(host, port.parse().map_err(Error::unavailable)?, &node)?;
            reply = target.run_asking(&command, size).await;
        }
        unless_error(reply?)
    }

    fn node_for(&self, key: &Key) -> Result<Arc<Node>, Error> {
        let (slot, shards) = (slot_of(&key.to_redis_args().concat()), self.shards.read());
        let shard = shards.get(shards.partition_point(|(last, _)| *last < slot));
        shard
            .map(|(_, node)| Arc::clone(node))
            .ok_or_else(|| Error::unavailable("no node serves this key's slot"))
    }

    /// If nobody answers, what is known stays.
    async fn look_again_after(self: &Arc<Self>, gap: Duration) {
        {
            let mut last = self.last_look.lock();
            if last.elapsed() < gap {
                return;
            }
            *last = Instant::now();
        }
        if let Err(error) = self.look(LOOK_GAP).await {
            log::debug!("cannot learn where Redis keeps its keys: {error}");
        }
    }

    /// Asks everyone at once, so that a frozen node delays nothing.
    async fn look(self: &Arc<Self>, limit: Duration) -> Result<(), Error> {
        let mut nodes = self.seeds.clone();
        if let Kind::Cluster = self.kind {
            nodes.extend(self.primaries());
        }
        // As tasks, so that a late answer still counts and a dead connection is still noticed.
        let ask = |node| {
            tokio::spawn(Arc::clone(self).learn_from(node))
                .map(|joined| joined.map_err(Error::unavailable)?)
        };
        timeout(limit, select_ok(nodes.into_iter().map(ask)))
            .await
            .map_err(|_| Error::TimedOut)?
            .map(drop)
    }

    async fn learn_from(self: Arc<Self>, node: Arc<Node>) -> Result<(), Error> {
        let mut epoch = 0;
        if let Kind::Sentinel { service } = &self.kind {
            let reply =
                unless_error(node.ask(redis::cmd("SENTINEL").arg(("MASTER", service))).await?)?;
            epoch = parse::<HashMap<String, String>>(reply)?
                .get("config-epoch")
                .and_then(|text| text.parse().ok())
                .unwrap_or(0);
        }
        let mut shards = self.shards_known_to(&node).await?;
        shards.sort_by_key(|(last, _)| *last);
        // A sentinel that was cut off with the old primary still names it.
        let mut known = self.epoch.lock();
        if epoch < known.0 && known.1.elapsed() < EPOCH_LIFE {
            return Err(Error::unavailable("a sentinel has not heard of the last failover"));
        }
        (*known, *self.shards.write()) = ((epoch, Instant::now()), shards);
        Ok(())
    }

    async fn shards_known_to(&self, node: &Arc<Node>) -> Result<Vec<(u16, Arc<Node>)>, Error> {
        match &self.kind {
            Kind::Single => Ok(vec![(SLOTS - 1, Arc::clone(node))]),
            Kind::Sentinel { service } => {
                let reply = node
                    .ask(redis::cmd("SENTINEL").arg(("GET-MASTER-ADDR-BY-NAME", service)))
                    .await?;
                let address: Option<(String, u16)> = parse(unless_error(reply)?)?;
                let (host, port) = address.ok_or_else(|| {
                    Error::unavailable(format!("Sentinel knows no service {service:?}"))
                })?;
                Ok(vec![(SLOTS - 1, self.node_at(&host, port, node)?)])
            }
            Kind::Cluster => {
                let ranges: Vec<Vec<Value>> =
                    parse(unless_error(node.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?)?)?;
                let mut shards = Vec::<(u16, Arc<Node>)>::new();
                for range in ranges {
                    let [_, last, Value::Array(primary), ..] = &range[..] else { continue };
                    let [host, port, ..] = &primary[..] else { continue };
                    let host = parse::<Option<String>>(host.clone())?.unwrap_or_default();
                    let found = self.node_at(&host, parse(port.clone())?, node)?;
                    let same = shards
                        .iter()
                        .map(|(_, node)| node)
                        .find(|node| node.address() == found.address());
                    shards.push((parse(last.clone())?, same.cloned().unwrap_or(found)));
                }
                Some(shards)
                    .filter(|shards| !shards.is_empty())
                    .ok_or_else(|| Error::unavailable("the cluster has no slots"))
            }
        }
    }

    /// Keeps the connections to a node that is known. No host means that of the node that said so.
    fn node_at(&self, host: &str, port: u16, source: &Node) -> Result<Arc<Node>, Error> {
        let mut address = source.address().clone();
        match &mut address {
            ConnectionAddr::Tcp(own_host, own_port)
            | ConnectionAddr::TcpTls { host: own_host, port: own_port, .. } => {
                *own_port = port;
                if !host.is_empty() {
                    *own_host = host.to_owned();
                }
            }
            _ => address = ConnectionAddr::Tcp(host.to_owned(), port),
        }
        match self.primaries().into_iter().find(|node| *node.address() == address) {
            Some(known) => Ok(known),
            None => Node::new(
                self.template.clone().set_addr(address),
                matches!(self.kind, Kind::Cluster),
            ),
        }
    }
}

/// By the cluster specification, in which `{...}` picks the part that counts.
fn slot_of(key: &[u8]) -> u16 {
    let after_brace = key.splitn(2, |&byte| byte == b'{').nth(1);
    let tag = after_brace.and_then(|rest| rest.get(..memchr::memchr(b'}', rest)?));
    crc16::State::<crc16::XMODEM>::calculate(tag.filter(|tag| !tag.is_empty()).unwrap_or(key))
        % SLOTS
}

fn parse<T: FromRedisValue>(value: Value) -> Result<T, Error> {
    T::from_redis_value(value).map_err(Error::unavailable)
}
