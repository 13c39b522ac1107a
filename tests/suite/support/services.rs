//! Throwaway Redis and database servers on loopback.

use std::{
    env, fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    process::{Child, Command},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::{Backend, unprivileged, until};

/// Stopped when dropped.
pub(crate) struct Service {
    pub(crate) address: SocketAddr,
    pub(crate) dir: TempDir,
    /// The signal that ends it at once, and what it logs when it is ready.
    manner: (Signal, &'static str),
    process: Mutex<(Command, Option<Child>)>,
}

impl Service {
    /// `{port}` in an argument is the server's port.
    pub(crate) async fn redis(program: &str, args: &[&str]) -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
        let mut command = Command::new(find(program));
        command.current_dir(&dir).args(["--bind", "127.0.0.1", "--save", ""]);
        let args = ["--port", "{port}"].iter().chain(args);
        command.args(args.map(|arg| arg.replace("{port}", &address.port().to_string())));
        Self::started(command, dir, address, (Signal::KILL, "eady to accept connections")).await
    }

    /// Watches `primary` as the service `shop`.
    pub(crate) async fn sentinel(primary: &Self) -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
        let settings = format!(
            "bind 127.0.0.1\nport {}\nsentinel monitor shop 127.0.0.1 {} 2\n\
             sentinel down-after-milliseconds shop 1000\nsentinel failover-timeout shop 3000\n",
            address.port(),
            primary.address.port()
        );
        fs::write(dir.path().join("sentinel.conf"), settings).unwrap();
        let mut command = Command::new(find("redis-server"));
        command.current_dir(&dir).args(["sentinel.conf", "--sentinel"]);
        Self::started(command, dir, address, (Signal::KILL, "+monitor")).await
    }

    /// Three primaries come first, then their replicas.
    pub(crate) async fn cluster(replicas_each: usize, node_timeout_ms: &str) -> Vec<Self> {
        let settings = [
            "--cluster-enabled",
            "yes",
            "--repl-diskless-sync-delay",
            "0",
            "--cluster-node-timeout",
            node_timeout_ms,
        ];
        let nodes =
            join_all((0..3 * (1 + replicas_each)).map(|_| Self::redis("redis-server", &settings)))
                .await;
        let mut create = Command::new(find("redis-cli"));
        create
            .args(["--cluster", "create"])
            .args(nodes.iter().map(|node| node.address.to_string()));
        super::run(create.args([
            "--cluster-yes",
            "--cluster-replicas",
            &replicas_each.to_string(),
        ]));
        let is_up = |node: &Self| {
            node.cli(&["cluster", "info"]).contains("cluster_state:ok")
                && !node.cli(&["info"]).contains("link_status:down")
        };
        until("the cluster is up", async || nodes.iter().all(is_up)).await;
        nodes
    }

    pub(crate) fn cli(&self, args: &[&str]) -> String {
        let mut cli = Command::new(find("redis-cli"));
        let output =
            cli.args(["-p", &self.address.port().to_string()]).args(args).output().unwrap();
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// For `shop::open_store`.
    pub(crate) fn place(kind: &str, servers: &[Self]) -> String {
        format!(
            "{kind}://{}",
            Vec::from_iter(servers.iter().map(|server| server.address.to_string())).join(",")
        )
    }

    pub(crate) async fn postgres(settings: &[&str]) -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
        let mut initdb = unprivileged(&find("initdb"), dir.path());
        let made = initdb
            .args(["-D", "data", "-U", "shop", "-A", "trust", "--no-sync", "--no-locale"])
            .output()
            .unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));

        let mut command = unprivileged(&find("postgres"), dir.path());
        command.args([
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "-p",
            &address.port().to_string(),
        ]);
        command.args(["fsync=off"].iter().chain(settings).flat_map(|setting| ["-c", setting]));
        Self::started(command, dir, address, (Signal::QUIT, "ready to accept connections")).await
    }

    pub(crate) async fn mariadb() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("data")).unwrap();
        // Without grant tables this is all the installation that it needs.
        let mut install = Command::new(find("mariadbd"));
        install
            .args(["--no-defaults", "--bootstrap", "--innodb-log-file-size=32M"])
            .args(geteuid().is_root().then_some("--user=root"));
        super::run(install.arg("--datadir").arg(dir.path().join("data")));
        let settings =
            ["--skip-grant-tables", "--innodb-log-file-size=32M", "--innodb-flush-method=fsync"];
        Self::mysql_family("mariadbd", dir, &settings).await
    }

    pub(crate) async fn mysql() -> Self {
        // Installing takes seconds, so each server gets a copy.
        static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
            let (data, scratch) = (
                env::temp_dir().join(format!("idempotency-mysql-{}", geteuid().as_raw())),
                tempfile::tempdir().unwrap(),
            );
            if !data.exists() {
                let mut install = Command::new(find("mysqld"));
                install.args([
                    "--no-defaults",
                    "--initialize-insecure",
                    "--innodb-redo-log-capacity=8M",
                    "--datadir",
                ]);
                super::run(install.arg(scratch.path().join("data")));
                let _ = fs::rename(scratch.path().join("data"), &data);
            }
            data
        });
        let dir = tempfile::tempdir().unwrap();
        super::run(Command::new("cp").arg("-r").arg(&*INSTALLED).arg(dir.path().join("data")));
        let settings = [
            "--mysqlx=OFF",
            "--skip-log-bin",
            "--performance-schema=OFF",
            "--innodb-redo-log-capacity=32M",
        ];
        Self::mysql_family("mysqld", dir, &settings).await
    }

    async fn mysql_family(program: &str, dir: TempDir, settings: &[&str]) -> Self {
        let (mut command, address) = (Command::new(find(program)), free_address());
        command.args([
            "--no-defaults",
            "--bind-address=127.0.0.1",
            "--innodb-buffer-pool-size=64M",
            "--innodb-use-native-aio=0",
        ]);
        command
            .args(geteuid().is_root().then_some("--user=root"))
            .arg(format!("--port={}", address.port()));
        command.args(
            [("datadir", "data"), ("socket", "socket"), ("tmpdir", "")]
                .map(|(name, path)| format!("--{name}={}", dir.path().join(path).display())),
        );
        command.args(settings);
        Self::started(command, dir, address, (Signal::KILL, "ready for connections")).await
    }

    async fn started(
        command: Command,
        dir: TempDir,
        address: SocketAddr,
        manner: (Signal, &'static str),
    ) -> Self {
        let service = Self { address, dir, manner, process: Mutex::new((command, None)) };
        service.start().await;
        service
    }

    pub(crate) fn of(backend: &Backend) -> &Self {
        backend.owner.downcast_ref().unwrap()
    }

    pub(crate) fn postgres_url(&self) -> String {
        format!("postgres://shop@{}/postgres", self.address)
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join("log")).unwrap()).into_owned()
    }

    pub(crate) async fn start(&self) {
        {
            let log = fs::File::create(self.dir.path().join("log")).unwrap();
            let (command, child) = &mut *self.process.lock().unwrap();
            *child = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        }
        until("the store's server is ready", async || {
            let status = self.process.lock().unwrap().1.as_mut().unwrap().try_wait().unwrap();
            assert!(status.is_none(), "the store's server ended:\n{}", self.log());
            self.log().contains(self.manner.1)
        })
        .await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.lock().unwrap().1.as_ref().unwrap()), signal)
            .unwrap();
    }

    pub(crate) fn stop(&self) {
        if let Some(mut child) = self.process.lock().unwrap().1.take() {
            let _ = kill_process(Pid::from_child(&child), self.manner.0);
            let _ = child.wait();
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Below the ephemeral range, so that no client takes the port while its server restarts. A
/// cluster node also needs the port 10,000 above.
fn free_address() -> SocketAddr {
    // Counted, so that two tests never pick one port before either has bound it.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(12_000..21_000).into());
    let candidate = || SocketAddr::from(([127, 0, 0, 1], NEXT.fetch_add(1, SeqCst)));
    let is_free = |address: &SocketAddr| {
        [0, 10_000].iter().all(|up| TcpListener::bind((address.ip(), address.port() + up)).is_ok())
    };
    std::iter::repeat_with(candidate).take(100).find(is_free).expect("a free port")
}

/// Looks on `PATH`, then where Debian keeps its servers.
pub(crate) fn find(program: &str) -> PathBuf {
    let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(debian.map(|version| version.path().join("bin")));
    // Debian's `mysqld` is MariaDB.
    let is_it = |path: &PathBuf| {
        path.canonicalize().is_ok_and(|real| real.ends_with("mariadbd") == (program == "mariadbd"))
    };
    let found = dirs.chain(["/usr/sbin".into()]).map(|dir| dir.join(program)).find(is_it);
    found.unwrap_or_else(|| panic!("this test needs `{program}` on PATH; see docs/architecture.md"))
}
