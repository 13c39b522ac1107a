//! A route's pattern, as a label and as part of record ids.

use std::{cell::RefCell, sync::LazyLock};

use actix_web::HttpRequest;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::key::without_names;

/// Each is made once and kept, so that a label is `Copy`. An app declares only so many.
#[derive(Debug)]
pub(crate) struct Route {
    pub(super) pattern: String,
    pub(super) nameless: String,
}

static ALL: LazyLock<Mutex<HashMap<&'static str, &'static Route>>> = LazyLock::new(Mutex::default);

impl Route {
    /// Before routing, it is the first pattern that matches the path, whatever its guards.
    pub(super) fn of(request: &HttpRequest) -> Option<&'static Self> {
        request.match_pattern().map(Self::with_pattern)
    }

    fn with_pattern(pattern: String) -> &'static Self {
        let mut all = ALL.lock();
        all.get(&*pattern).copied().unwrap_or_else(|| {
            let route =
                &*Box::leak(Box::new(Self { nameless: without_names(&pattern).into(), pattern }));
            all.insert(&route.pattern, route);
            route
        })
    }
}

/// The routes that one middleware has met, by pattern. Each comes with whether a request has had that
/// very text as its path. Then actix need not try each of the app's patterns again, since at any one
/// place in an app a path always has the same route.
#[derive(Default)]
pub(crate) struct KnownRoutes(RefCell<HashMap<&'static str, (&'static Route, bool)>>);

impl KnownRoutes {
    /// The same as [`Route::of`].
    pub(crate) fn of(&self, request: &HttpRequest) -> Option<&'static Route> {
        let (path, mut known) = (request.path(), self.0.borrow_mut());
        if let Some(&(route, true)) = known.get(path) {
            return Some(route);
        }
        let pattern = request.match_pattern()?;
        let is_path = pattern == path;
        if !is_path && let Some(&(route, _)) = known.get(&*pattern) {
            return Some(route);
        }
        let route = Route::with_pattern(pattern);
        known.insert(&route.pattern, (route, is_path));
        Some(route)
    }
}
