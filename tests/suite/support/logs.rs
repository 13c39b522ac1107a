//! What this process has logged, across all tests.

use std::sync::Mutex;

use log::{Level, Log, Metadata, Record};

static LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Capture;

impl Log for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("actix_web_idempotency")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            LINES.lock().unwrap().push((record.level(), record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

pub(crate) fn capture() {
    if log::set_logger(&Capture).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

/// Whether one line at this level has all of these.
pub(crate) fn has(level: Level, parts: &[&str]) -> bool {
    let lines = LINES.lock().unwrap();
    lines.iter().any(|line| line.0 == level && parts.iter().all(|part| line.1.contains(part)))
}
