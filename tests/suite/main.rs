//! Tests through the public API, on real sockets, processes and servers. They run on Linux.

#[macro_use]
mod support;

mod bodies;
#[cfg(feature = "client")]
mod client;
#[cfg(feature = "testing")]
mod conformance;
mod crash;
mod defaults;
mod disk;
mod duplicates;
mod ecosystem;
mod examples;
mod failures;
mod formats;
mod large;
#[cfg(any(feature = "redis", feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod leases;
mod logins;
mod once;
mod operators;
mod placement;
#[cfg(feature = "postgres")]
mod postgres;
mod processes;
mod properties;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod receipts;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "redis")]
mod redis_fleets;
mod replays;
mod settings;
mod shutdown;
mod steps;
mod webhooks;
