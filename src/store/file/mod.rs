//! The default store: records in cacache, claims in lockfiles, and a journal in front of both.
//!
//! `jobs.rs` has the order of a request's file operations, and `recover.rs` what follows a crash.

mod cache;
mod change;
mod default_folder;
mod directory;
mod due;
mod jobs;
mod journal;
mod keys;
mod layout;
mod line;
mod local;
mod lockfile;
mod pool;
mod recover;
mod scan;
mod segment;
mod store;
mod sweep;
mod upkeep;

pub use self::store::FileStore;
