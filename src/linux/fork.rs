//! What a forked child, such as a data loader, must not inherit.
//!
//! A child that kept its parent's connections would keep them open after the parent's death. So
//! they are closed in the child, where nothing uses them or drops them: whatever owns one belongs
//! to a thread that the child does not have. A fork concerns the whole process, hence the statics.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// A bit for each descriptor, up to the kernel's usual limit.
static CONNECTIONS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made it from that process's forked children.
#[derive(Clone, Copy)]
pub(crate) struct Birthplace(u32);

impl Birthplace {
    pub fn here() -> Self {
        watch();
        Self(FORKS.load(Relaxed))
    }

    pub fn is_in_child(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Whether forked children close `descriptor`. That must be turned off before it is closed here.
pub(crate) fn close_in_children(descriptor: RawFd, on: bool) {
    watch();
    let (index, bit) = (descriptor as usize / 64, 1 << (descriptor % 64));
    if let Some(word) = CONNECTIONS.get(index) {
        WORDS_IN_USE.fetch_max(index + 1, Relaxed);
        if on {
            word.fetch_or(bit, Relaxed)
        } else {
            word.fetch_and(!bit, Relaxed)
        };
    }
}

fn watch() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler uses only atomics and `close`, which a forked child may.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in CONNECTIONS[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: see the top of this file.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}
