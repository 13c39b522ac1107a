//! What each test has logged. A test is known by its runtime, and its servers' workers join it.

use std::{cell::Cell, sync::Mutex};

use log::{Level, Log, Metadata, Record};
use tokio::runtime::{Handle, Id};

static LINES: Mutex<Vec<(Option<Id>, Level, String)>> = Mutex::new(Vec::new());

thread_local! {
    static JOINED: Cell<Option<Id>> = const { Cell::new(None) };
}

struct Capture;

impl Log for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("actix_web_idempotency")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            LINES.lock().unwrap().push((test(), record.level(), record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

fn test() -> Option<Id> {
    JOINED.get().or_else(|| Some(Handle::try_current().ok()?.id()))
}

/// Returns a call that makes its thread's lines this test's.
pub(crate) fn capture() -> impl Fn() + Clone + Send + 'static {
    if log::set_logger(&Capture).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    let test = test();
    move || JOINED.set(test)
}

/// Whether one of this test's lines at this level has all of these.
pub(crate) fn has(level: Level, parts: &[&str]) -> bool {
    let (lines, test) = (LINES.lock().unwrap(), test());
    let mut own = lines.iter().filter(|line| line.0 == test && line.1 == level);
    own.any(|line| parts.iter().all(|part| line.2.contains(part)))
}
