//! Closes the job's connections in a forked child, such as a worker of a data loader.
//!
//! If the child kept its copies, the connections would stay open after the parent's death, and the
//! other ranks would not notice that death. Closing them in the child is safe: whatever owns a
//! connection belongs to a thread that the child does not have, so nothing there uses or drops one.
//!
//! The state is static because a fork affects the whole process, not one job.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// One bit for each descriptor up to the kernel's usual limit. It is set if children must close it.
static CONNECTIONS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
/// How many words at the start of `CONNECTIONS` may have a bit set.
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
/// Each fork increments this in the child.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Detects that a value is being used in a forked child of the process that made it.
#[derive(Clone, Copy)]
pub(crate) struct ForkGuard(u32);

impl ForkGuard {
    pub fn here() -> Self {
        install_handler();
        Self(FORKS.load(Relaxed))
    }

    pub fn is_in_child(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Sets whether forked children close `descriptor`. The owner must turn this off before it closes
/// the descriptor, because the number can then be given to another file.
pub(crate) fn close_in_children(descriptor: RawFd, on: bool) {
    install_handler();
    let index = descriptor as usize / 64;
    let bit = 1 << (descriptor % 64);
    if let Some(word) = CONNECTIONS.get(index) {
        WORDS_IN_USE.fetch_max(index + 1, Relaxed);
        if on {
            word.fetch_or(bit, Relaxed)
        } else {
            word.fetch_and(!bit, Relaxed)
        };
    }
}

fn install_handler() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler uses only atomics and `close`, both of which are safe in a forked child.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in CONNECTIONS[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: nothing in the child uses or drops this descriptor, as the module's docs say.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}
