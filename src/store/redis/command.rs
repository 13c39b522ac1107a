//! What is sent to a node, and how a batch of it becomes one pipeline. `claims.lua` describes the values.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use bytes::{BufMut, Bytes};
use redis::{Cmd, Pipeline, RedisWrite, Script, ToRedisArgs, Value};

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
    Claim(Lease, Bytes),
    /// `value` follows `kind`, which is `R` or `L`.
    Complete {
        owner: [u8; 16],
        kind: u8,
        value: Bytes,
        ttl_ms: u64,
    },
    /// An action of `claims.lua`.
    Act(&'static str, Lease, Bytes),
    /// One that needs no lease.
    Ask(&'static str),
    Get,
    Set(Bytes, u64),
}

/// How a pipeline is put together.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// Whether one script may have several keys. A sharded server refuses that.
    pub(super) joins_keys: bool,
    /// For a node that does not know the scripts. `SCRIPT LOAD` has no key for a proxy to go by.
    pub(super) sends_source: bool,
}

impl Command {
    pub(super) fn is_joined(&self, manner: Manner) -> bool {
        manner.joins_keys && matches!(self.verb, Verb::Complete { .. })
    }

    pub(super) fn to_redis(&self, manner: Manner) -> Cmd {
        let mut command = Cmd::with_capacity(9, self.key.prefix.len() + 192);
        match &self.verb {
            Verb::Claim(lease, trace) => {
                let mut ttl = [0; 13];
                // A century has 13 digits.
                let _ = write!(&mut ttl[..], "{:013}", millis(lease.ttl));
                let claim = Joined([b"C", &lease.owner, &ttl, NO_EARLIER_TRACE, trace]);
                command.arg((
                    "SET",
                    &self.key,
                    claim,
                    "NX",
                    "GET",
                    "PX",
                    millis(lease.length) + millis(lease.ttl),
                ))
            }
            Verb::Complete { .. } => return complete(&[self], manner),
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
            Verb::Get => command.arg(("GET", &self.key)),
            Verb::Set(value, ttl_ms) => command.arg(("SET", &self.key, &value[..], "PX", ttl_ms)),
        };
        command
    }
}

/// The commands in order, but for the joined ones, which come last as one.
pub(super) fn pipeline(commands: &[Command], manner: Manner) -> Pipeline {
    let mut pipeline = Pipeline::with_capacity(commands.len());
    for command in commands.iter().filter(|command| !command.is_joined(manner)) {
        pipeline.add_command(command.to_redis(manner));
    }
    let joined: Vec<_> = commands.iter().filter(|command| command.is_joined(manner)).collect();
    if !joined.is_empty() {
        pipeline.add_command(complete(&joined, manner));
    }
    pipeline
}

/// A reply for each command of [`pipeline`].
pub(super) fn replies(commands: &[Command], manner: Manner, mut values: Vec<Value>) -> Vec<Value> {
    let has_joined = commands.iter().any(|command| command.is_joined(manner));
    let Some(last) = values.pop_if(|_| has_joined) else {
        return values;
    };
    let (mut values, mut joined) =
        (values.into_iter(), last.as_sequence().unwrap_or_default().iter());
    let reply = |command: &Command| match command.is_joined(manner) {
        true => joined.next().unwrap_or(&last).clone(),
        false => values.next().unwrap_or_default(),
    };
    commands.iter().map(reply).collect()
}

fn complete(all: &[&Command], manner: Manner) -> Cmd {
    let mut call = Cmd::with_capacity(3 + 4 * all.len(), 512 * all.len());
    call.arg(script(COMPLETE, &COMPLETE_HASH, manner)).arg(all.len());
    for command in all {
        call.arg(&command.key);
    }
    for command in all {
        if let Verb::Complete { owner, kind, value, ttl_ms } = &command.verb {
            call.arg((Joined([b"C", owner]), Joined([&[*kind], value]), ttl_ms));
        }
    }
    call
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
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let mut argument = out.bufmut_for_next_arg(self.0.iter().map(|part| part.len()).sum());
        self.0.iter().for_each(|part| argument.put_slice(part));
    }
}

impl ToRedisArgs for Key {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let suffix =
            self.large_of.map(|owner| format!(":{}", hex::encode(owner))).unwrap_or_default();
        Joined([self.prefix.as_bytes(), &to_hex(self.id.as_bytes()), suffix.as_bytes()])
            .write_redis_args(out);
    }
}
