//! Explores the interleavings of this crate's protocols with loom.
//!
//! No thread here ever wakes by a timeout, so loom reports a lost wake-up as a deadlock.
#![allow(unsafe_code)]

mod progress_lock;
mod sleep_flag;
mod slot_gather;
mod slot_queue;

use std::sync::Arc;

use loom::sync::{MutexGuard, mpsc};

use self::atomic::AtomicU32;
use crate::{SleepFlag, SleepState};

/// Runs `test` in every interleaving in which threads are preempted at most `preemptions` times.
fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(test);
}

pub mod atomic {
    pub use loom::sync::atomic::{AtomicBool, Ordering, fence};

    /// loom's `AtomicU32`, except that a store is made as a swap.
    ///
    /// In Rust's memory model, a swap comes directly after the write that it has read. loom does not
    /// enforce that against plain stores, and would let a notifier's swap undo a later store of the flag.
    pub struct AtomicU32(loom::sync::atomic::AtomicU32);

    impl AtomicU32 {
        pub fn new(value: u32) -> Self {
            Self(loom::sync::atomic::AtomicU32::new(value))
        }

        pub fn store(&self, value: u32, ordering: Ordering) {
            self.0.swap(value, ordering);
        }
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}

/// loom's mutex, with the methods of parking_lot's.
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// Wakes one [`Sleeper`].
#[derive(Clone)]
struct Notifier {
    flag: Arc<AtomicU32>,
    wake_ups: mpsc::Sender<()>,
}

impl Notifier {
    fn notify(&self, is_urgent: bool) {
        if SleepFlag(&self.flag).must_wake(is_urgent) {
            self.wake_ups.send(()).unwrap();
        }
    }
}

/// A thread that sleeps on a [`SleepFlag`].
struct Sleeper {
    notifier: Notifier,
    wake_ups: mpsc::Receiver<()>,
}

impl Sleeper {
    fn new() -> Self {
        let (sender, wake_ups) = mpsc::channel();
        Self {
            notifier: Notifier { flag: Arc::new(AtomicU32::new(0)), wake_ups: sender },
            wake_ups,
        }
    }

    fn until(&self, state: SleepState, mut is_done: impl FnMut() -> bool) {
        let flag = SleepFlag(&self.notifier.flag);
        while !is_done() {
            flag.set(state);
            if is_done() {
                return flag.clear();
            }
            self.wake_ups.recv().unwrap();
            flag.clear();
        }
    }
}
