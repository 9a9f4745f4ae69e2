//! Memory that ringfuse owns on a caller's behalf, and that it may have to free by itself.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Frees memory that cannot be freed on just any thread and at just any time.
pub(crate) trait Reclaimer: Send + Sync {
    /// Drops `owner`, perhaps later and on another thread. This does not block.
    fn reclaim(&self, owner: Box<dyn Send>);
}

/// The buffers or the result of an asynchronous call. Unless the caller gets the value, it goes to its
/// reclaimer, whichever thread lets go of it last. Without a reclaimer it is dropped as usual.
pub(crate) struct Owned<T> {
    /// `None` only once the value has been moved out.
    value: Option<T>,
    reclaim: Option<Box<dyn FnOnce(T) + Send>>,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), reclaim: None }
    }

    pub fn set_reclaimer(&mut self, reclaimer: Arc<dyn Reclaimer>)
    where
        T: Send + 'static,
    {
        self.reclaim = Some(Box::new(move |value| reclaimer.reclaim(Box::new(value))));
    }

    pub fn into_inner(mut self) -> T {
        self.value.take().expect("the value is moved out once")
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the value has not been moved out")
    }
}

impl<T> DerefMut for Owned<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("the value has not been moved out")
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Some(reclaim) = self.reclaim.take()
            && let Some(value) = self.value.take()
        {
            reclaim(value);
        }
    }
}
