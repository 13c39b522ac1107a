//! Server processes.

use std::{
    env, fs,
    ops::Deref,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::NamedTempFile;

use super::{Api, until};

const NOBODY: u32 = 65534;

/// Built here, because `cargo test --test suite` alone would leave stale ones.
static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let features = [
        ("client", cfg!(feature = "client")),
        ("postgres", cfg!(feature = "postgres")),
        ("redis", cfg!(feature = "redis")),
        ("sqlite", cfg!(feature = "sqlite")),
        ("mysql", cfg!(feature = "mysql")),
        ("sql-tls", cfg!(feature = "sql-tls")),
        ("utoipa", cfg!(feature = "utoipa")),
        ("testing", cfg!(feature = "testing")),
    ];
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--examples"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    build.args(
        features.iter().filter(|(_, is_on)| *is_on).flat_map(|(name, _)| ["--features", name]),
    );
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    assert!(build.status().unwrap().success(), "the examples do not build");
    env::current_exe().unwrap().parent().unwrap().with_file_name("examples")
});

pub(crate) fn example(name: &str) -> Command {
    let mut command = Command::new(EXAMPLES.join(name));
    command.env("PORT", "0").env("RUST_BACKTRACE", "0");
    command
}

pub(crate) fn test_server() -> Command {
    example("test_server")
}

/// A command that does not run as root, with `dir` open to it.
pub(crate) fn unprivileged(program: &Path, dir: &Path) -> Command {
    let mut command = Command::new(program);
    if geteuid().is_root() {
        std::os::unix::fs::chown(dir, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).unwrap();
    command.current_dir(dir);
    command
}

/// Killed when dropped.
pub(crate) struct Process {
    child: Child,
    api: Api,
    output: NamedTempFile,
}

impl Process {
    pub(crate) async fn start(command: &mut Command) -> Self {
        Self::start_with_ledger(command, None).await
    }

    /// Standard output goes to `ledger`, or else with standard error.
    pub(crate) async fn start_with_ledger(command: &mut Command, ledger: Option<fs::File>) -> Self {
        let output = tempfile::Builder::new().append(true).tempfile().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        let child = command.stdout(ledger.unwrap_or_else(file)).stderr(file()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let mut process = Self { child, api: Api::new(([127, 0, 0, 1], 0).into()), output };
        until("the server listens", async || {
            let (status, output) = (process.child.try_wait().unwrap(), process.output());
            let address = output
                .split_once("Listening on http://")
                .and_then(|(_, rest)| rest.split_once('\n'));
            assert!(status.is_none() || address.is_some(), "the server ended:\n{output}");
            address.map(|(address, _)| process.api.address = address.parse().unwrap()).is_some()
        })
        .await;
        process
    }

    pub(crate) fn output(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap()
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The most memory that it has used, in bytes.
    pub(crate) fn peak_memory(&self) -> usize {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.pid().as_raw_pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        until("the process ends", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Deref for Process {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!(
                "the server's last output:\n{}",
                lines[lines.len().saturating_sub(15)..].join("\n")
            );
        }
    }
}

/// Copied by another process: a file that this one has open for writing cannot be executed.
pub(crate) fn copy_of_test_server(dir: &Path) -> PathBuf {
    assert!(
        Command::new("cp").arg(EXAMPLES.join("test_server")).arg(dir).status().unwrap().success()
    );
    let copy = dir.join("test_server");
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    copy
}
