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

type Routes = HashMap<&'static str, &'static Route>;

static ALL: LazyLock<Mutex<Routes>> = LazyLock::new(Mutex::default);
thread_local!(static SEEN: RefCell<Routes> = RefCell::default());

impl Route {
    /// Before routing, it is the first pattern that matches the path, whatever its guards.
    pub(super) fn of(request: &HttpRequest) -> Option<&'static Self> {
        let pattern = request.match_pattern()?;
        Some(SEEN.with_borrow_mut(|seen| {
            seen.get(&*pattern).copied().unwrap_or_else(|| {
                let mut all = ALL.lock();
                let made = || {
                    &*Box::leak(Box::new(Self {
                        nameless: without_names(&pattern).into(),
                        pattern: pattern.clone(),
                    }))
                };
                let route = all.get(&*pattern).copied().unwrap_or_else(made);
                all.insert(&route.pattern, route);
                seen.insert(&route.pattern, route);
                route
            })
        }))
    }
}

/// The paths that one middleware has found to be their own pattern, since actix would try each of the
/// app's patterns in turn. At any one place in an app, a path always has the same route.
#[derive(Default)]
pub(crate) struct PlainPaths(RefCell<Routes>);

impl PlainPaths {
    /// The same as [`Route::of`].
    pub(crate) fn route(&self, request: &HttpRequest) -> Option<&'static Route> {
        let (path, mut known) = (request.path(), self.0.borrow_mut());
        known.get(path).copied().or_else(|| {
            let route = Route::of(request)?;
            known.extend((route.pattern == path).then_some((&*route.pattern, route)));
            Some(route)
        })
    }
}
