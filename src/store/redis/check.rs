//! Finds out at the start whether a server would lose records or refuse the store's commands.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use redis::{FromRedisValue, InfoDict, Value};

use super::{
    command::{Command, Key, Manner, Verb},
    node::{Node, code},
    topology::{Kind, Topology},
};
use crate::store::{error::Error, lease::server::Lease};

/// Enough that some belong to another node, if this is one of a cluster.
const PROBE_KEYS: usize = 32;

/// Why the store cannot work.
#[derive(Clone)]
pub(super) struct Objection {
    pub(super) text: String,
    /// Then another prefix may cure it.
    pub(super) is_about_keys: bool,
}

/// Returns the policy of a node that evicts, if there is one. Fails if no node can be reached.
pub(super) async fn eviction_policy(
    topology: &Topology,
    name: &str,
) -> Result<Option<String>, Error> {
    let (nodes, info) = (topology.primaries(), redis::cmd("INFO"));
    let replies = join_all(nodes.iter().map(|node| node.ask(&info))).await;
    if replies.iter().all(Result::is_err) {
        return Err(replies.into_iter().find_map(Result::err).unwrap_or(Error::TimedOut));
    }
    let mut evicting = None;
    for reply in replies {
        let info = reply
            .ok()
            .filter(|reply| code(reply).is_none())
            .and_then(|reply| InfoDict::from_redis_value(reply).ok());
        let field = |name| info.as_ref()?.get::<String>(name);
        if let Some(version) = field("redis_version")
            && version
                .split('.')
                .next()
                .and_then(|major| major.parse::<u32>().ok())
                .is_some_and(|major| major < 7)
        {
            return Err(Error::unavailable(format!("version {version} is older than 7")));
        }
        match field("maxmemory_policy") {
            Some(policy) if policy == "noeviction" => {}
            Some(policy) => evicting = Some(policy),
            None => log::warn!(
                "cannot check whether {name} evicts, since `INFO` does not say. A retry of an evicted \
                 key runs again: see that maxmemory-policy is noeviction"
            ),
        }
    }
    Ok(evicting)
}

/// Takes keys of its own through every command, on every node that answers.
pub(super) async fn try_commands(
    topology: &Topology,
    prefix: &str,
    name: &str,
) -> Option<Objection> {
    let nodes = topology.primaries();
    for replies in join_all(nodes.iter().map(|node| probe(node, prefix))).await {
        let replies = replies
            .inspect_err(|error| log::warn!("cannot try the store's commands on {name}: {error}"));
        for reply in replies.unwrap_or_default() {
            let Value::ServerError(error) = reply else { continue };
            let (details, is_cluster) =
                (error.details().unwrap_or_default(), matches!(topology.kind, Kind::Cluster));
            let text = match error.code() {
                "MOVED" | "ASK" if is_cluster => continue,
                "MOVED" => "it is a node of a cluster; use `connect_cluster`".to_owned(),
                code @ ("OOM" | "LOADING" | "BUSY" | "CLUSTERDOWN" | "TRYAGAIN" | "NOREPLICAS") => {
                    log::warn!("cannot try the store's commands on {name}: {code} {details}");
                    break;
                }
                code => format!("it refuses a command that the store needs: {code} {details}"),
            };
            return Some(Objection { text, is_about_keys: details.contains("key") });
        }
    }
    None
}

async fn probe(node: &Node, prefix: &str) -> Result<Vec<Value>, Error> {
    let second = Duration::from_secs(1);
    let leases =
        (0..PROBE_KEYS).map(|_| Lease::new(rand::random::<[u8; 32]>().into(), second, second));
    let lives = |lease: Lease| {
        let act = |action| Verb::act(action, &lease, Bytes::new());
        let complete = Verb::Complete {
            owner: lease.owner,
            kind: b'R',
            value: Bytes::new(),
            ttl_ms: 1,
            may_keep_expiry: false,
        };
        let key = Key { prefix: prefix.into(), id: lease.id, large_of: None };
        [
            Verb::claim(&lease, b""),
            act("renew"),
            Verb::act("take", &Lease::new(lease.id, second, second), Bytes::new()),
            act("abandon"),
            act("take"),
            act("release"),
            Verb::Glance,
            Verb::Ask("remove"),
            complete,
        ]
        .map(|verb| Command { key: key.clone(), verb })
    };
    let commands: Vec<_> = leases.flat_map(lives).collect();
    // The source first, which also teaches the node the scripts.
    let mut replies =
        node.send_as(&commands, Manner { joins_keys: false, sends_source: true }, 0).await?;
    // A server that wants a password hangs up on a long command.
    if !replies.iter().any(|reply| code(reply) == Some("NOAUTH")) {
        replies.extend(node.send(&commands, 0).await?);
    }
    Ok(replies)
}
