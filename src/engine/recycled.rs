//! The caller's end of a completion. The completions of ended calls are kept for the thread's later calls,
//! so that those need not allocate.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::{RefCell, UnsafeCell};
use std::ops::Deref;
use std::sync::Arc;

use super::Completion;

/// The most that a thread keeps of each type: the completions of over 10,000 calls.
const SPARE_BYTES: usize = 2 << 20;

type Shared<P> = Arc<Completion<Payload<P>>>;

thread_local! {
    /// A `Vec<Shared<P>>` for each type of payload that the thread has used.
    static SPARES: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// The engine only keeps this alive. Nothing but the completion's one [`Recycled`] reaches into it.
pub(crate) struct Payload<P>(UnsafeCell<Option<P>>);

// SAFETY: a shared reference gives no access to the value.
unsafe impl<P: Send> Sync for Payload<P> {}

/// If this is the last reference to its completion, dropping it makes the completion a spare.
pub(crate) struct Recycled<P> {
    /// `None` only while this is being dropped.
    completion: Option<Shared<P>>,
    /// Needs `P: 'static`, which the handles that hold this do not demand.
    keep: fn(Shared<P>),
}

impl<P: Send + 'static> Recycled<P> {
    /// A completion that is not done.
    #[inline]
    pub fn new(payload: P) -> Self {
        let spare = with_spares(Vec::pop).flatten();
        let completion = spare.unwrap_or_else(|| Completion::new(Payload(None.into())));
        let mut this = Self { completion: Some(completion), keep };
        *this.payload() = Some(payload);
        this
    }

    /// A reference for the engine, or for another thread that waits.
    #[inline]
    pub fn share(&self) -> Arc<Completion> {
        self.completion.clone().expect("it has not been dropped")
    }
}

impl<P> Recycled<P> {
    /// The payload stays at its address until it is taken.
    #[inline]
    pub fn payload(&mut self) -> &mut Option<P> {
        // SAFETY: only this value reaches into the cell, and it is borrowed exclusively.
        unsafe { &mut *self.payload.0.get() }
    }
}

impl<P> Deref for Recycled<P> {
    type Target = Completion<Payload<P>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.completion.as_ref().expect("it has not been dropped")
    }
}

impl<P> Drop for Recycled<P> {
    #[inline]
    fn drop(&mut self) {
        self.completion.take().into_iter().for_each(self.keep);
    }
}

fn keep<P: 'static>(mut completion: Shared<P>) {
    let Some(unshared) = Arc::get_mut(&mut completion) else { return };
    // These may run destructors of the program's, and so come before the spares are borrowed.
    unshared.reset();
    *unshared.payload.0.get_mut() = None;
    with_spares(|spares| {
        if spares.len() < SPARE_BYTES / size_of::<Completion<Payload<P>>>() {
            spares.push(completion);
        }
    });
}

/// `None` while the thread exits.
#[inline]
fn with_spares<P: 'static, R>(work: impl FnOnce(&mut Vec<Shared<P>>) -> R) -> Option<R> {
    let visit = |all: &RefCell<Vec<Box<dyn Any>>>| {
        let all = &mut *all.borrow_mut();
        if let Some(spares) = all.iter_mut().find_map(|it| it.downcast_mut()) {
            return work(spares);
        }
        let mut spares = Vec::new();
        let result = work(&mut spares);
        all.push(Box::new(spares));
        result
    };
    SPARES.try_with(visit).ok()
}
