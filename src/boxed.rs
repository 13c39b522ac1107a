//! Boxes a large future without copying it.

use std::pin::Pin;

/// `Box::pin` would make the future on the stack and copy all of it, though little is in use yet.
#[inline(always)]
pub(crate) fn boxed<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
