//! The protocols by which ringfuse's threads and processes share memory without losing a wake-up.
//! Programs use them through the `ringfuse` crate, and nothing here is stable.
//!
//! They form a crate of their own so that its unit tests can build this very code on loom's atomics
//! and locks, and so explore its interleavings.

mod progress_lock;
mod sleep_flag;
pub mod slot_gather;
pub mod slot_queue;
#[cfg(test)]
mod tests;

pub use self::progress_lock::{Driven, Ended, ProgressLock, Role};
pub use self::sleep_flag::{SleepFlag, SleepState};

/// The primitives that the protocols are built on.
mod primitives {
    #[cfg(not(test))]
    pub use {parking_lot::Mutex, std::sync::atomic};

    #[cfg(test)]
    pub use crate::tests::{Mutex, atomic};
}
