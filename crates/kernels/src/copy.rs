//! A copy for data that is not in this core's cache.

use crate::isa::{Isa, detect};

const CACHE_LINE: usize = 64;
/// How far ahead the copy prefetches.
const PREFETCH_BYTES: usize = 2048;

/// Does what `copy_from_slice` does, for a stretch of a long stream of data.
///
/// `memcpy` takes a stretch of some kilobytes to be in the cache, and does not prefetch it. When it comes
/// from main memory or from another core, prefetching both sides makes the copy a fifth faster.
#[inline]
pub fn copy(from: &[u8], to: &mut [u8]) {
    let Some(isa) = detect().filter(|_| from.len() >= 2 * PREFETCH_BYTES) else {
        return to.copy_from_slice(from);
    };
    let unaligned = to.as_ptr().align_offset(CACHE_LINE);
    to[..unaligned].copy_from_slice(&from[..unaligned]);
    let (from, from_rest) = from[unaligned..].as_chunks::<CACHE_LINE>();
    let (to, to_rest) = to[unaligned..].as_chunks_mut::<CACHE_LINE>();
    assert_eq!(from.len(), to.len());
    isa.run(
        #[inline(always)]
        || {
            for (from, to) in from.iter().zip(to) {
                isa.prefetch(from.as_ptr().wrapping_add(PREFETCH_BYTES));
                isa.prefetch_for_write(to.as_ptr().wrapping_add(PREFETCH_BYTES));
                *to = *from;
            }
        },
    );
    to_rest.copy_from_slice(from_rest);
}
