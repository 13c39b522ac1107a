//! What is sent to a node, and how a batch of it becomes one pipeline. `claims.lua` describes the values.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use redis::{Cmd, Pipeline, RedisWrite, Script, ToRedisArgs, Value};
use smallvec::SmallVec;

use crate::store::{
    expiry::millis,
    id::{RecordId, to_hex},
    lease::server::Lease,
};

const CLAIMS: &str = include_str!("claims.lua");
const COMPLETE: &str = include_str!("complete.lua");
static CLAIMS_HASH: LazyLock<Script> = LazyLock::new(|| Script::new(CLAIMS));
static COMPLETE_HASH: LazyLock<Script> = LazyLock::new(|| Script::new(COMPLETE));

pub(super) const NO_EARLIER_TRACE: &[u8; 13] = b"0000000000000";

#[derive(Clone)]
pub(super) struct Key {
    pub(super) prefix: Arc<str>,
    pub(super) id: RecordId,
    /// For the bytes of a large record, which are apart so that no claim has to carry them.
    pub(super) large_of: Option<[u8; 16]>,
}

#[derive(Clone)]
pub(super) struct Command {
    pub(super) key: Key,
    pub(super) verb: Verb,
}

#[derive(Clone)]
pub(super) enum Verb {
    /// Settles a first request and a replay, at a fraction of a script's cost.
    Claim {
        value: SmallVec<[u8; 64]>,
        life_ms: u64,
    },
    /// A `GET` that may join others, and then reads a value of another type as none.
    Glance,
    /// `value` follows `kind`, which is `R` or `L`.
    Complete {
        owner: [u8; 16],
        kind: u8,
        value: Bytes,
        ttl_ms: u64,
        /// Whether the claim's expiry will do, if it was made for the same TTL.
        may_keep_expiry: bool,
    },
    /// An action of `claims.lua`.
    Act(&'static str, Box<Lease>, Bytes),
    /// One that needs no lease.
    Ask(&'static str),
    Get,
    Set(Bytes, u64),
}

impl Verb {
    #[inline(always)]
    pub(super) fn claim(lease: &Lease, trace: &[u8]) -> Self {
        let mut value = SmallVec::new();
        for part in [b"C", &lease.owner[..], &digits(millis(lease.ttl)), NO_EARLIER_TRACE, trace] {
            value.extend_from_slice(part);
        }
        Self::Claim { value, life_ms: lease.life_ms() }
    }

    pub(super) fn act(action: &'static str, lease: &Lease, trace: Bytes) -> Self {
        Self::Act(action, Box::new(*lease), trace)
    }
}

/// How a pipeline is put together.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// Whether one script may have several keys. A sharded server refuses that.
    pub(super) joins_keys: bool,
    /// For a node that does not know the scripts. `SCRIPT LOAD` has no key for a proxy to go by.
    pub(super) sends_source: bool,
}

/// All the commands of a group but the first are sent as one.
#[derive(Clone, Copy, PartialEq)]
enum Group {
    Single,
    Completions,
    Glances,
}

impl Command {
    fn group(&self, manner: Manner) -> Group {
        match self.verb {
            Verb::Complete { .. } if manner.joins_keys => Group::Completions,
            Verb::Glance if manner.joins_keys => Group::Glances,
            _ => Group::Single,
        }
    }

    pub(super) fn to_redis(&self, manner: Manner) -> Cmd {
        let mut command = Cmd::with_capacity(9, self.key.prefix.len() + 192);
        match &self.verb {
            Verb::Claim { value, life_ms } => {
                command.arg(("SET", &self.key, &value[..], "NX", "GET", "PX", life_ms))
            }
            Verb::Complete { .. } => return complete([self].into_iter(), 1, manner),
            Verb::Act(action, lease, trace) => (command.arg(script(CLAIMS, &CLAIMS_HASH, manner)))
                .arg((
                    1,
                    &self.key,
                    action,
                    &lease.owner[..],
                    millis(lease.length),
                    millis(lease.ttl),
                    &trace[..],
                )),
            Verb::Ask(action) => {
                command.arg(script(CLAIMS, &CLAIMS_HASH, manner)).arg((1, &self.key, action))
            }
            Verb::Get | Verb::Glance => command.arg(("GET", &self.key)),
            Verb::Set(value, ttl_ms) => command.arg(("SET", &self.key, &value[..], "PX", ttl_ms)),
        };
        command
    }
}

/// The single commands in order, and then one for each other group.
pub(super) fn pipeline(commands: &[Command], manner: Manner) -> Pipeline {
    let of = |group| commands.iter().filter(move |command| command.group(manner) == group);
    let mut pipeline = Pipeline::with_capacity(of(Group::Single).count() + 2);
    of(Group::Single).for_each(|command| _ = pipeline.add_command(command.to_redis(manner)));
    if let count @ 1.. = of(Group::Completions).count() {
        pipeline.add_command(complete(of(Group::Completions), count, manner));
    }
    if let count @ 1.. = of(Group::Glances).count() {
        let mut get = Cmd::with_capacity(1 + count, 96 * count);
        of(Group::Glances).fold(get.arg("MGET"), |get, command| get.arg(&command.key));
        pipeline.add_command(get);
    }
    pipeline
}

/// A reply for each command of [`pipeline`]. A group's one reply, such as an error, goes to all
/// its commands.
pub(super) fn replies(commands: &[Command], manner: Manner, mut values: Vec<Value>) -> Vec<Value> {
    let mut take = |group| match values
        .pop_if(|_| commands.iter().any(|command| command.group(manner) == group))
    {
        Some(Value::Array(replies)) => (replies.into_iter(), Value::Nil),
        for_all => (Vec::new().into_iter(), for_all.unwrap_or_default()),
    };
    let (glances, completions) = (take(Group::Glances), take(Group::Completions));
    if values.len() == commands.len() {
        return values;
    }
    let mut groups = [(values.into_iter(), Value::Nil), completions, glances];
    let reply = |command: &Command| {
        let (replies, for_all) = &mut groups[command.group(manner) as usize];
        replies.next().unwrap_or_else(|| for_all.clone())
    };
    commands.iter().map(reply).collect()
}

fn complete<'a>(
    all: impl Iterator<Item = &'a Command> + Clone,
    count: usize,
    manner: Manner,
) -> Cmd {
    let mut call = Cmd::with_capacity(3 + 3 * count, 640 * count);
    call.arg(script(COMPLETE, &COMPLETE_HASH, manner)).arg(count);
    all.clone().fold(&mut call, |call, command| call.arg(&command.key));
    for command in all {
        if let Verb::Complete { owner, kind, value, ttl_ms, may_keep_expiry } = &command.verb {
            let mark: &[u8] = if *may_keep_expiry { b"" } else { b"!" };
            call.arg((Joined([b"C", owner, &digits(*ttl_ms), mark]), Joined([&[*kind], value])));
        }
    }
    call
}

/// A century has 13.
fn digits(mut millis: u64) -> [u8; 13] {
    let mut digits = [0; 13];
    for digit in digits.iter_mut().rev() {
        (*digit, millis) = (b'0' + (millis % 10) as u8, millis / 10);
    }
    digits
}

fn script(
    source: &'static str,
    script: &'static Script,
    manner: Manner,
) -> (&'static str, &'static str) {
    if manner.sends_source { ("EVAL", source) } else { ("EVALSHA", script.get_hash()) }
}

/// One argument, written from its parts.
struct Joined<'a, const N: usize>([&'a [u8]; N]);

impl<const N: usize> ToRedisArgs for Joined<'_, N> {
    #[inline(always)]
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let mut argument = out.writer_for_next_arg();
        // It writes to memory.
        self.0.iter().for_each(|part| _ = argument.write_all(part));
    }
}

impl ToRedisArgs for Key {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let (prefix, id) = (self.prefix.as_bytes(), to_hex(self.id.as_bytes()));
        match self.large_of {
            None => Joined([prefix, &id]).write_redis_args(out),
            Some(owner) => {
                Joined([prefix, &id, b":", hex::encode(owner).as_bytes()]).write_redis_args(out)
            }
        }
    }
}
