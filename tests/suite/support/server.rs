//! A server in the test's own process.

use std::{net::TcpListener, ops::Deref};

use actix_web::{App, HttpServer, dev::ServerHandle, rt, web};
use actix_web_idempotency::Builder;

use super::{
    Api, Spelling, logs,
    shop::{self, Factory, State},
};

pub(crate) struct Server {
    api: Api,
    handle: ServerHandle,
    pub(crate) state: web::Data<State>,
}

impl Server {
    pub(crate) fn shop(builder: Builder, spelling: Spelling) -> Self {
        Self::listen(move |state| shop::app(builder.clone(), spelling, state))
    }

    /// Any app, with the shop's state and its `/runs`.
    pub(crate) fn of<T: Factory>(app: impl Fn() -> App<T> + Clone + Send + 'static) -> Self {
        Self::listen(move |state| app().app_data(state).configure(shop::controls))
    }

    /// For an app that hides `/runs`.
    pub(crate) fn runs_so_far(&self) -> usize {
        self.state.runs.load(std::sync::atomic::Ordering::SeqCst)
    }

    fn listen<T: Factory>(
        app: impl Fn(web::Data<State>) -> App<T> + Clone + Send + 'static,
    ) -> Self {
        let join_log = logs::capture();
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), web::Data::<State>::default());
        let (api, shared) = (Api::new(listener.local_addr().unwrap()), web::Data::clone(&state));
        let server = HttpServer::new(move || (join_log(), app(shared.clone())).1)
            .workers(2)
            .disable_signals();
        let server = server.listen(listener).unwrap().run();
        let handle = server.handle();
        std::thread::spawn(|| rt::System::new().block_on(server));
        Self { api, handle, state }
    }
}

impl Deref for Server {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The command is sent at once; the future only reports its end.
        drop(self.handle.stop(false));
    }
}
