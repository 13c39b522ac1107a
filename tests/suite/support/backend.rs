//! A fresh, empty store of each kind.

use std::{any::Any, path::Path, sync::Arc, time::Duration};

use actix_web_idempotency::{
    Builder,
    store::{MemoryStore, Store},
};

use super::{Process, Server, Spelling, shop, test_server};

pub(crate) struct Backend {
    pub(crate) store: Arc<dyn Store>,
    /// For `shop::open_store`.
    pub(crate) place: String,
    /// The directory or the server, which ends with this.
    pub(crate) owner: Arc<dyn Any + Send + Sync>,
}

impl Backend {
    pub(crate) async fn memory() -> Self {
        Self {
            store: Arc::new(MemoryStore::isolated()),
            place: "memory://".to_owned(),
            owner: Arc::new(()),
        }
    }

    pub(crate) async fn file() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self::at(format!("{}/store", dir.path().display()), Arc::new(dir)).await
    }

    pub(crate) async fn unsynced() -> Self {
        let file = Self::file().await;
        Self::at(format!("unsynced://{}", file.place), file.owner).await
    }

    #[cfg(feature = "redis")]
    pub(crate) async fn redis() -> Self {
        let server =
            super::services::Service::redis("redis-server", &["--appendonly", "yes"]).await;
        Self::at(format!("redis://{}", server.address), Arc::new(server)).await
    }

    #[cfg(feature = "postgres")]
    pub(crate) async fn postgres() -> Self {
        let server = super::services::Service::postgres(&[]).await;
        Self::at(server.postgres_url(), Arc::new(server)).await
    }

    #[cfg(feature = "sqlite")]
    pub(crate) async fn sqlite() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self::at(format!("sqlite://{}/shop.db", dir.path().display()), Arc::new(dir)).await
    }

    #[cfg(feature = "mysql")]
    pub(crate) async fn mariadb() -> Self {
        Self::on_mysql(super::services::Service::mariadb().await).await
    }

    #[cfg(feature = "mysql")]
    pub(crate) async fn mysql() -> Self {
        Self::on_mysql(super::services::Service::mysql().await).await
    }

    #[cfg(feature = "mysql")]
    async fn on_mysql(server: super::services::Service) -> Self {
        let url = format!("mysql://root@{}", server.address);
        shop::Database::connect(&url).await.run("CREATE DATABASE shop").await;
        Self::at(format!("{url}/shop"), Arc::new(server)).await
    }

    pub(crate) async fn at(place: String, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { store: shop::open_store(&place, Duration::from_secs(15)).await, place, owner }
    }

    pub(crate) fn dir(&self) -> &Path {
        Path::new(&self.place)
    }

    pub(crate) fn builder(&self) -> Builder {
        shop::builder().store(Arc::clone(&self.store))
    }

    pub(crate) fn shop(&self) -> Server {
        Server::shop(self.builder(), Spelling::Data)
    }

    /// A server process on this store.
    pub(crate) async fn process(&self, env: &[(&str, &str)]) -> Process {
        Process::start(test_server().env("STORE", &self.place).envs(env.iter().copied())).await
    }
}

pub(crate) struct Setup {
    pub(crate) backend: Backend,
    pub(crate) spelling: Spelling,
}

impl Setup {
    pub(crate) fn start(&self) -> Server {
        self.start_with(|builder| builder)
    }

    pub(crate) fn start_with(&self, configure: impl FnOnce(Builder) -> Builder) -> Server {
        Server::shop(configure(self.backend.builder()), self.spelling)
    }
}
